# Usage, in ~/.ferry: PYTHON_VERSION UV_VERSION WHEEL. Installs ferry in ./venv. Safe to repeat.
set -eu
python_version=$1 uv_version=$2 wheel=$3
PATH=$PATH:$PWD/uv/bin
command -v uv >/dev/null || python3 -m pip install --quiet --target uv "uv==$uv_version"
# The image's own Python is too old for JAX. uv fetches another if the machine has none that fits.
venv/bin/python -V 2>/dev/null | grep -qF "Python $python_version." ||
  uv venv --quiet --clear --python "$python_version" venv
uv pip install --quiet --python venv/bin/python --reinstall-package tpu-ferry \
  --constraints constraints.txt "./$wheel[tpu,swarm,gcs]"
venv/bin/ferry --help >/dev/null
line='. ~/.ferry/environment'
grep -qsxF "$line" ~/.profile || printf '\n%s\n' "$line" >>~/.profile
