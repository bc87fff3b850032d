version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - errorlint
    - gocritic
    - misspell
    - nilerr
    - revive
    - unconvert
    - unparam
    - usetesting
  exclusions:
    presets:
      - std-error-handling
    rules:
      - path: (_test\.go|^server/internal/|^internal/)
        linters: [revive]
        text: ^exported
      # A test's helper names its session even if all its callers use the same one.
      - path: _test\.go
        linters: [unparam]
        text: always receives
formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/optstate/optstate
