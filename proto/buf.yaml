version: v2
lint:
  use: [STANDARD]
  # These rules let calls change apart from each other. Keepers are all of one release.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: &keepers [tiepoint/v1/offer.proto, tiepoint/v1/parity.proto]
    RPC_REQUEST_STANDARD_NAME: *keepers
    RPC_RESPONSE_STANDARD_NAME: *keepers
breaking:
  use: [FILE]
