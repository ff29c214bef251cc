#!/usr/bin/env bash
# Installs mxmoe into a new environment outside the checkout, and uses it there as a newcomer would.
#
#     tests/try_install.sh [wheel|git]
#
# `wheel` builds one from this tree; `git` installs the last commit from this repository's URL. The new environment
# borrows its dependencies from $PYTHON (default: python), unless FRESH=1 asks for all of them to be downloaded.
set -euo pipefail

python=${PYTHON:-python}
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

"$python" -m venv "$work/env"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
borrowed=$("$python" -c "$packages")
cd "$work"
own=$(env/bin/python -c "$packages")

case ${1:-wheel} in
    wheel) env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout" && source=$(echo dist/*.whl) ;;
    git) source="git+file://$checkout" ;;
    *) echo "usage: $0 [wheel|git]" >&2 && exit 2 ;;
esac
if [[ ${FRESH:-} == 1 ]]; then
    env/bin/pip install --quiet "$source"
else
    env/bin/pip install --quiet --no-deps "$source"
    echo "$borrowed" > "$own/borrowed.pth"
fi

echo "== the package installs one top-level name"
names=$(cut -d/ -f1 "$own"/mxmoe-*.dist-info/RECORD | grep -v -e '^\.\.' -e 'dist-info$' | sort -u)
[[ $names == mxmoe ]] || { echo "it installs: $names" >&2 && exit 1; }

echo "== the README's library example"
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' "$checkout/README.md" > example.py
grep -q mxmoe example.py
env/bin/python example.py

echo "== a bare mxmoe ranks our own submission"
env/bin/mxmoe
ls leaderboard/rows/*.json

echo "== mxmoe --submission passes a right kernel and fails a wrong one"
one_case=(--mode test --case "dhidden: 256; dexpert: 256; nroutedexperts: 4; nexpertspertoken: 2; nsharedexperts: 1; bs: 4; seed: 1")
echo "from reference import ref_kernel as custom_kernel" > right.py
printf 'def custom_kernel(data):\n    return data[0].clone()\n' > wrong.py
env/bin/mxmoe --submission right.py "${one_case[@]}"
env/bin/mxmoe --submission wrong.py "${one_case[@]}" && status=0 || status=$?
[[ $status == 1 ]]

echo "== the report page and the bundler find their files"
env/bin/mxmoe board --html board.html
env/bin/mxmoe bundle --submission "$own/mxmoe/_harness/submission.py" -o bundle.py
echo "The installed package works."
