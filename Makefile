# Everything here needs Go, and the Python parts python3 3.11 or later. Other needs are named with their targets.
# .ci/run installs them all on Debian.

PYTHON_TASK := client/python/dev.sh
BUF := go tool -modfile=tools/go.mod buf
GOLANGCI_LINT := go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
GENERATED := gen internal/storagev1 internal/kernel client/python/src/optstate/v1
DIGEST_TESTS := -run 'Digest|FMA' ./optimizer ./internal/kernel
CLUSTER_BENCH := go test ./bench/cluster -tags cluster -run '^$$' -bench
FUZZ_TIME ?= 1m

.PHONY: build test test-go test-python test-race test-portable test-models test-browser test-cluster test-long \
	fuzz lint generate check-generated bench bench-cluster bench-go

build:
	go build -o bin/optstate ./cmd/optstate

test: test-go test-python

test-go:
	go test ./...

test-python:
	$(PYTHON_TASK) test --numprocesses 2

# Needs a C compiler. The simulated disk's suite runs one goroutine at a time, so it is left out.
test-race:
	go test -race -timeout 30m -skip 'AtAnyOperation|MissingSync|FlippedByte' ./...

# The same bits without assembly, with fused multiply-adds and on arm64. Needs x86-64 and qemu-user.
test-portable:
	go test -tags purego $(DIGEST_TESTS)
	GOAMD64=v3 go test $(DIGEST_TESTS)
	GOAMD64=v3 go test -tags purego $(DIGEST_TESTS)
	GOARCH=arm64 go test -exec qemu-aarch64 $(DIGEST_TESTS)
	GOARCH=arm64 go test -exec qemu-aarch64 -run StoredFormat ./server
	GOOS=darwin GOARCH=arm64 go build ./...

# Downloads distilgpt2 from huggingface.co.
test-models:
	$(PYTHON_TASK) test-models

# Needs chromium on PATH.
test-browser:
	go test -tags browser ./server/web/...

# Needs Linux, chromium and micromamba, with which it installs etcd and MinIO.
test-cluster:
	tools/install-cluster.sh
	go test -tags cluster -p 1 ./server/store/s3 ./e2e/cluster
	go test -tags browser,cluster -run AnotherNode ./server/web

test-long:
	OPTSTATE_LONG=1 go test -timeout 3h ./...
	OPTSTATE_LONG=1 $(PYTHON_TASK) test

fuzz:
	go test -run '^$$' -fuzzminimizetime 1s -fuzztime $(FUZZ_TIME) -fuzz FuzzLog ./server/store/local
	go test -run '^$$' -fuzzminimizetime 1s -fuzztime $(FUZZ_TIME) -fuzz FuzzImport ./server/internal/statefile
	go test -run '^$$' -fuzzminimizetime 1s -fuzztime $(FUZZ_TIME) -fuzz FuzzUnmarshal ./internal/wire
	go test -run '^$$' -fuzzminimizetime 1s -fuzztime $(FUZZ_TIME) -fuzz FuzzStep ./server

lint:
	$(GOLANGCI_LINT) run --build-tags browser,cluster ./...
	cd internal/kernel/_generate && $(GOLANGCI_LINT) run ./...
	$(BUF) lint
	$(BUF) format --diff --exit-code
	$(PYTHON_TASK) lint

generate:
	$(BUF) generate
	go generate ./internal/kernel
	$(PYTHON_TASK) generate

check-generated: generate
	go mod tidy -diff
	git diff --exit-code -- $(GENERATED)
	test -z "$$(git ls-files --others --exclude-standard -- $(GENERATED))"

# Needs Linux, iproute2 and util-linux. Rewrites the tables of SUITES, or of all, in docs/.
bench:
	$(PYTHON_TASK) bench $(SUITES)

# Needs what test-cluster and bench need.
bench-cluster:
	tools/install-cluster.sh
	$(CLUSTER_BENCH) 'Scaling|Failover|Outage' -benchtime 1x
	$(CLUSTER_BENCH) 'Step|Round' -benchtime 10s

bench-go:
	go test -run '^$$' -bench . ./optimizer ./bench
