PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUBS ?= client
# Empty, to use the helm, etcd, kube-*, prometheus and promtool on PATH.
DEPLOY_TOOLS ?= $(VENV)/deploy-tools
# Empty, to use the clang++ on PATH. It must be as new as the LLVM in Triton.
CLANG ?= $(VENV)/clang
# Processes for the tests. 0 runs them all in one.
WORKERS ?= auto

.PHONY: demo test test-gpu test-sanitizer test-compile test-compile-sample test-deploy test-install
.PHONY: test-amd test-amd-sample dist lint stubs benchmark

demo: $(VENV)/.with-base
	$(BIN)/mqa-server demo

test: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist loadgroup

test-gpu: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 8 -m gpu

SANITIZE = compute-sanitizer --error-exitcode 1 $(BIN)/pytest -m gpu tests/kernels tests/aiter tests/latent
SANITIZED = hostile or golden or empty or stale or stores_stop or table_is_read or lengths_around or hopper or ties
# Without its cache, PyTorch allocates each tensor alone, so that its bounds are known.
# But it then cannot allocate while it captures a graph.
test-sanitizer: $(VENV)/.with-test
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZE) -k "($(SANITIZED)) and not graph"
	$(SANITIZE) -k "($(SANITIZED)) and graph"

test-compile-sample: ONLY = -m sample
COMPILE = TRITON_INTERPRET=0 $(BIN)/pytest --numprocesses $(WORKERS) $(ONLY) tests/compile
# With the installed Triton, and then with the oldest that pyproject.toml allows. That one uses the
# FP8 conversions of a process's first AMD chip for every later chip, so gfx950 runs apart.
test-compile test-compile-sample: $(VENV)/.with-test $(VENV)/triton-oldest
	$(COMPILE)
	PYTHONPATH=$(VENV)/triton-oldest $(COMPILE) -k "not gfx950"
	PYTHONPATH=$(VENV)/triton-oldest $(COMPILE) -k gfx950

AMD_ARCHS ?= gfx942 gfx950 gfx1250
test-amd-sample: ONLY = -m sample
test-amd: $(AMD_ARCHS:%=emulate-%) $(patsubst %,emulate-oldest-%,$(filter-out gfx1250,$(AMD_ARCHS)))
test-amd-sample: $(AMD_ARCHS:%=emulate-%)

EMULATE_TESTS = $(if $(CLANG),EMULATOR_CLANG=$(abspath $(CLANG))/bin/clang++) EMULATE=$* TRITON_INTERPRET=0 \
	$(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 8
emulate-%: $(VENV)/.with-test | $(CLANG)
	$(EMULATE_TESTS) $(ONLY) tests/amd tests/kernels tests/latent tests/aiter

# The emulator's proof and the self-test, with the oldest Triton. That has no code for gfx1250.
emulate-oldest-%: $(VENV)/.with-test $(VENV)/triton-oldest | $(CLANG)
	PYTHONPATH=$(VENV)/triton-oldest $(EMULATE_TESTS) tests/amd

test-deploy: $(VENV)/.with-test | $(DEPLOY_TOOLS)
	PATH="$(addsuffix /bin:,$(abspath $(DEPLOY_TOOLS)))$$PATH" $(BIN)/pytest -rsfE tests/deploy

test-install: $(VENV)/.with-test
	$(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 4 tests/install

dist: $(VENV)/.with-test
	for project in . kernels client; do $(BIN)/python -m build --outdir dist $$project || exit; done

lint: $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/buf lint proto
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(MAKE) -s stubs STUBS=$$fresh && \
	for stub in $$fresh/mqa_client/wire/*; do \
		cmp $$stub client/mqa_client/wire/$${stub##*/} || { echo "Run 'make stubs'."; exit 1; }; \
	done

# Mapping the proto's folder onto the package gives the stubs the right imports.
stubs: $(VENV)/.with-lint
	$(BIN)/python -m grpc_tools.protoc -Imqa_client/wire=proto/mqa/v1 \
		--python_out=$(STUBS) --pyi_out=$(STUBS) --grpc_python_out=$(STUBS) proto/mqa/v1/service.proto

benchmark: $(VENV)/.with-benchmark
	$(BIN)/pip install --quiet --no-deps --requirement benchmarks/peers.txt
	for family in logits select attention latent engine transport blocks sequences generate; do \
		PATH=$(abspath $(BIN)):$$PATH python -m benchmarks.$$family || exit; \
	done
	$(BIN)/python -m benchmarks.plot

$(VENV)/triton-oldest: | $(VENV)/.with-test
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

# conda-forge's Prometheus has no promtool. Debian's, only unpacked, starts no service.
$(VENV)/deploy-tools: | $(BIN)/pip
	(micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge \
		'kubernetes-helm>=4' kubernetes-server etcd && \
	cd $@ && apt-get download --quiet prometheus && dpkg-deb --extract prometheus_*.deb debian && \
	cp debian/usr/bin/prom* bin) || { rm -rf $@; exit 1; }

$(VENV)/clang: | $(BIN)/pip
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge clangxx=23 || \
		{ rm -rf $@; exit 1; }

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# PyPI's Triton is added only where torch brought none, since it would overwrite ROCm's.
$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	$(BIN)/python -c "import importlib.util as u; exit(not u.find_spec('triton'))" || \
		$(BIN)/pip install --quiet --editable ".[triton]"
	touch $@
