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
    echo "Installing into $folder" >&2
    "${PYTHON:-python3}" -m venv "$folder"
    local pip=("$bin/python" -m pip install --quiet --no-compile --disable-pip-version-check)
    # torch goes first and alone, so that no other package chooses its build.
    [[ " $* " != *" $torch "* ]] || "${pip[@]}" "$torch"
    "${pip[@]}" "$@"
    echo "$wanted" >"$folder/installed"
}

# venv_with NAME EXTRAS PIP-ARGUMENT...: as `venv`, with what setup.cfg requires for these extras,
# which have commas between them. It imports the checkout as it stands and builds no C code, so it
# is quick, and can be made while tests run.
venv_with() {
    local name=$1 extras=$2 listed packages
    shift 2
    listed=$("${PYTHON:-python3}" -c '
import configparser, sys
setup = configparser.ConfigParser()
setup.read(sys.argv[1])
lists = [setup["options.extras_require"][extra] for extra in sys.argv[2].split(",")]
print(*map(str.strip, [setup["options"]["install_requires"], *lists]), sep="\n")
' "$checkout/setup.cfg" "$extras")
    IFS=$'\n' read -r -d '' -a packages <<<"$listed" || true
    venv "$name" "$@" "${packages[@]}"
    echo "$checkout" >"$(site_packages "$bin/python")/checkout.pth"
}

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
