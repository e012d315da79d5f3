BEGIN TRANSACTION;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, started REAL, pid INTEGER, folder TEXT, environment TEXT
);
INSERT INTO "runs" VALUES(1,1.79828660770895504958e+09,28535,'/src/nights/1',NULL);
INSERT INTO "runs" VALUES(2,1.79828661416626095774e+09,28889,'/src/nights/2',NULL);
INSERT INTO "runs" VALUES(3,1.79828662180920338629e+09,29044,'/src/nights/3',NULL);
INSERT INTO "runs" VALUES(4,1.79828662604896116249e+09,29125,'/src/nights/4',NULL);
INSERT INTO "runs" VALUES(5,1798286630.36495,29197,'/src/nights/5',NULL);
INSERT INTO "runs" VALUES(6,1.79828663631308484078e+09,29489,'/src/nights/6',NULL);
INSERT INTO "runs" VALUES(7,1.79828663820093941688e+09,29574,'/src/nights/7','{"gpus": {"GPUs": "none"}, "system": {"kernel": "Linux 6.8.0", "machine": "x86_64", "python": "3.11.7"}, "limits": {"open files": "20000", "processes": "96345", "locked memory": "8388608", "address space": "unlimited", "stack size": "8388608", "/dev/shm bytes": "25273536512"}, "variables": {}, "packages": {"ast-serialize": "0.13.1", "build": "1.6.1", "cachetools": "8.0.5", "click": "8.5.1", "colorama": "0.4.6", "coverage": "7.18.0", "distlib": "0.4.5", "execnet": "2.1.2", "filelock": "4.7.0", "fsspec": "2026.9.0", "gputop-tests": "0.1.0", "grimp": "3.21", "hypothesis": "6.177.3", "import-linter": "2.18", "iniconfig": "2.3.1", "iree-base-runtime": "3.14.0", "jinja2": "3.1.6", "librt": "0.17.0", "linkify-it-py": "2.2.3", "markdown-it-py": "4.4.0", "markupsafe": "3.0.4", "mdit-py-plugins": "0.8.0", "mdurl": "0.1.2", "ml-dtypes": "0.7.0", "mpmath": "1.3.0", "mypy": "2.5.0", "mypy-extensions": "1.2.0", "networkx": "3.6.1", "numpy": "2.4.6", "nvidia-ml-py": "13.620.70", "packaging": "26.4", "pathspec": "1.1.1", "pip": "23.2.1", "platformdirs": "4.16.0", "pluggy": "1.7.0", "psutil": "7.2.2", "py-spy": "0.4.4", "pyamdgpuinfo": "2.1.8", "pygments": "2.21.1", "pyproject-api": "1.14.2", "pyproject-hooks": "1.3.3", "pystack": "1.7.2", "pytest": "9.2.0", "pytest-cov": "7.1.0", "pytest-rerunfailures": "16.7", "pytest-timeout": "2.4.0", "pytest-xdist": "3.9.0", "python-discovery": "1.9.16", "rich": "15.0.0", "ruff": "0.17.8", "setuptools": "84.2.1", "sortedcontainers": "2.4.0", "sympy": "1.14.0", "textual": "8.2.8", "tomli-w": "1.2.0", "torch": "2.13.0+cpu", "tox": "4.71.1", "types-psutil": "7.2.2.20261217", "typing-extensions": "4.16.0", "uv": "0.13.15", "virtualenv": "21.19.0", "watchdog": "7.1.1"}}');
CREATE TABLE tests (
    test TEXT PRIMARY KEY, run INTEGER, s1 REAL, s2 REAL, s3 REAL, s4 REAL, s5 REAL
) WITHOUT ROWID;
INSERT INTO "tests" VALUES('test_it.py::test_crashes',7,0.0009,0.001,0.0015,0.0015,0.0016);
INSERT INTO "tests" VALUES('test_it.py::test_fails',7,0.0012,0.0011,0.0012,0.0012,0.0011);
INSERT INTO "tests" VALUES('test_it.py::test_hangs',7,0.001,0.0017,0.0013,0.0012,NULL);
INSERT INTO "tests" VALUES('test_it.py::test_sound',7,0.004,0.002,0.002,0.0022,0.0019);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',7);
COMMIT;
PRAGMA user_version = 1;
