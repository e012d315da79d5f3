#!/usr/bin/env bash
# Runs real_suite.py on other projects' own tests. Each gets an environment of its own under FOLDER.
# Run it with: benchmarks/real_suites.sh FOLDER [cpython] [trio] [joblib] [numpy] [accelerate] [dask] [distributed]
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1" && cd "$1" && shift
unset PYTHONDONTWRITEBYTECODE

install() {
    [ -d "$suite" ] || python3 -m venv "$suite"
    "$suite/bin/pip" install --quiet "$repository" pytest-xdist "$@"
    packages=$("$suite/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
}

# These suites open ports and end processes, so they get a network and a process table of their own.
compare() {
    unshare -rnpf --mount-proc sh -c 'ip link set lo up && "$@"' sh \
        env PATH="$PWD/$suite/bin:$PATH" python "$repository/benchmarks/real_suite.py" "$@"
}

cpython() {
    install
    compare -n2 --pyargs test.test_{threading,subprocess,queue,asyncio}
}

trio() {
    install trio==0.35.0 trustme
    compare -p trio._tests.pytest_plugin --skip-optional-imports --pyargs trio
}

joblib() {
    install joblib numpy
    compare --pyargs joblib
}

numpy() {
    install numpy==2.4.6 hypothesis
    compare -m "not slow" --pyargs numpy.{lib,linalg,random,fft,ma,polynomial}
}

accelerate() {
    install accelerate==1.16.0 torch==2.13.0 parameterized transformers
    "$suite/bin/pip" download --quiet --no-deps --no-binary accelerate accelerate==1.16.0
    tar xf accelerate-1.16.0.tar.gz
    HF_HUB_OFFLINE=1 compare --continue-on-collection-errors "$PWD/accelerate-1.16.0/tests"
}

dask() {
    install 'dask[array,distributed]==2026.11.0'
    compare --pyargs dask.tests.test_{distributed,threaded,multiprocessing,local,delayed}
}

# Only Debian's package of distributed has its tests, so this is the release in Debian 12.
distributed() {
    install distributed==2022.12.1 'numpy<2' 'tornado<6.3' 'msgpack<1.1' 'pytest<8' 'setuptools<80' cryptography
    apt-get download -qq python3-distributed
    dpkg -x python3-distributed_2022.12.1*.deb debian
    cp -r debian/usr/lib/python3/dist-packages/distributed/tests "$packages/distributed"
    compare -n3 -p distributed.utils_test -m "not slow" \
        "$packages"/distributed/tests/test_{nanny,actor,locks,queues,semaphore,failed_workers,as_completed}.py
}

[ $# != 0 ] || set -- cpython trio joblib numpy accelerate dask distributed
failed=0
for suite in "$@"; do
    "$suite" || failed=1
done
exit $failed
