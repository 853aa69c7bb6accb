"""No JDK is described."""

JDK_BUILD_TEMPLATE = ""
