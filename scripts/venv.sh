# Sourced by the scripts beside it, which each keep their own virtual environments in .venvs/.
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
torch=torch==2.13.0
# Every worker would compile the package anew.
unset PYTHONDONTWRITEBYTECODE

# venv NAME PIP-ARGUMENT...: sets $bin. It installs again only if what is asked for has changed.
venv() {
    local folder=$checkout/.venvs/$1 wanted
    shift
    bin=$folder/bin
    wanted="$* $(cat "$checkout"/setup.{cfg,py} "$checkout"/shardloader/{columns/native/*,memory/*.c} | cksum)"
    [[ -f $folder/installed && $(<"$folder/installed") == "$wanted" ]] && return
    echo "Installing into $folder: $*" >&2
    "${PYTHON:-python3}" -m venv "$folder"
    local pip=("$bin/python" -m pip install --quiet --no-compile --disable-pip-version-check)
    # torch goes first and alone, so that no other package chooses its build.
    [[ " $* " != *" $torch "* ]] || "${pip[@]}" "$torch"
    "${pip[@]}" "$@"
    echo "$wanted" >"$folder/installed"
}
