"""Macros for libraries, programs, generated protobuf code and tests."""

# For code that is never hot, so that it compiles quickly.
UNOPTIMISED = ["-O0", "-U_FORTIFY_SOURCE"]

def _with_precompiled_header(rule, deps, copts = [], **kwargs):
    header = "unoptimised" if "-O0" in copts else "optimised"
    rule(
        copts = copts + ["--include=tools/bazel/%s.h" % header, "-Winvalid-pch"],
        deps = deps + ["//tools/bazel:" + header],
        **kwargs
    )

def library(name, **kwargs):
    """A cc_library that compiles with a precompiled header."""
    _with_precompiled_header(native.cc_library, name = name, **kwargs)

def program(name, **kwargs):
    """A cc_binary that compiles with a precompiled header."""
    _with_precompiled_header(native.cc_binary, name = name, **kwargs)

def proto_cc_library(name, deps = [], grpc = False, **kwargs):
    """Compiles tiepoint/v1/NAME.proto, included as "tiepoint/v1/NAME.pb.h".

    Args:
      name: the schema's file name without its ending.
      deps: the targets of the schemas that it imports.
      grpc: whether to make the target NAME_grpc as well, with the service stubs.
      **kwargs: passed to each cc_library.
    """
    stem = "tiepoint/v1/" + name
    endings = {name: ".pb"}
    command = "protoc -Iproto --cpp_out=$(RULEDIR) proto/%s.proto" % stem
    if grpc:
        endings[name + "_grpc"] = ".grpc.pb"
        command += " --grpc_out=$(RULEDIR) --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin)"
    native.genrule(
        name = name + "_sources",
        srcs = native.glob(["tiepoint/v1/*.proto"]),
        outs = [stem + ending + kind for ending in endings.values() for kind in (".h", ".cc")],
        cmd = command,
    )
    for target, ending in endings.items():
        is_stub = target != name
        library(
            name = target,
            srcs = [stem + ending + ".cc"],
            hdrs = [stem + ending + ".h"],
            copts = ["-w"] + (UNOPTIMISED if is_stub else []),
            includes = ["."],
            deps = [name, "@system//:grpc"] if is_stub else deps + ["@system//:protobuf"],
            **kwargs
        )

def gtest(name, deps, srcs = None, size = "small", **kwargs):
    """A GoogleTest program from NAME.cc."""
    _with_precompiled_header(
        native.cc_test,
        name = name,
        size = size,
        srcs = srcs or [name + ".cc"],
        copts = UNOPTIMISED,
        deps = deps + ["@system//:gtest"],
        **kwargs
    )
