#!/bin/sh
# Installs spectune as a systemd service, or upgrades it. Settings, keys and drop-ins are kept.
set -eu
umask 022

usage="Usage: deploy/install.sh [--models FOLDER]... [--share FILE]... [--gpu] [--root FOLDER] [--no-program]
  --models      lets the service read that folder, at the same path
  --share       lets the service, and nobody else, read a private datastore or head in such a folder
  --gpu         opens the sandbox for a GPU
  --root        installs under that folder in place of /, and starts nothing
  --no-program  leaves /opt/spectune as it is"

fail() { printf '%s\n' "$1" >&2; exit 1; }

# The service runs as a user of its own, so it has only the rights that everyone has.
check_models() {
  case $1 in *[!-[:alnum:]\ /._+@,=]*) fail "$1 has a character that a unit file would misread: rename it." ;; esac
  closed=$(find "$1" \( -type d ! -perm -o=rx -o -type f -name '*.gguf' ! -perm -o=r \) -print -quit)
  [ -z "$closed" ] || fail "The service could not read $closed. Run: chmod -R o+rX '$1'"
  # In the sandbox, the folders above one in /home are stand-ins that anyone may enter.
  case $1 in /home/*) return ;; /root | /root/*) fail "The service cannot enter /root: move $1, say to /srv/models." ;; esac
  above=$1
  while above=$(dirname "$above") && [ "$above" != / ]; do
    [ -n "$(find "$above" -maxdepth 0 -perm -o=x)" ] ||
      fail "The service could not enter $above. Move $1, or run: chmod o+x '$above'"
  done
}

# The service's user has no fixed id, so a private file is opened to a group that only it is in.
share() {
  mkdir -p "$root/etc/sysusers.d"
  echo "g $group -" >"$root/etc/sysusers.d/spectune.conf"
  systemd-sysusers --root="${root:-/}" spectune.conf 2>/dev/null || fail "Could not make the group $group."
  chgrp "$(awk -F: -v name=$group '$1 == name { print $3 }' "$root/etc/group")" "$1"
  chmod g=r "$1"
  printf '[Service]\nSupplementaryGroups=%s\n' $group >"$units/spectune.service.d/files.conf"
}

deploy=$(cd "$(dirname "$0")" && pwd)
group=spectune-files root='' binds='' shared='' gpu='' program=yes
while [ $# -gt 0 ]; do
  case $1 in
    --models)
      [ -d "${2-}" ] || fail "--models needs a folder, and '${2-}' is not one."
      folder=$(realpath -- "$2")
      check_models "$folder"
      binds="${binds}BindReadOnlyPaths=\"$folder\"
"
      shift ;;
    --share)
      [ -f "${2-}" ] || fail "--share needs a file, and '${2-}' is not one."
      shared="$shared$(realpath -- "$2")
"
      shift ;;
    --root) root=$(realpath -m -- "${2:?--root needs a folder.}"); shift ;;
    --gpu) gpu=yes ;;
    --no-program) program='' ;;
    -h | --help) echo "$usage"; exit ;;
    *) fail "Unknown option $1. $usage" ;;
  esac
  shift
done
[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "Run this as root: sudo deploy/install.sh"

if [ "$program" ]; then
  export PYTHON="${PYTHON:-/usr/bin/python3}"
  found=$(command -v "$PYTHON") || fail "There is no $PYTHON: name Python 3.11 or newer in PYTHON."
  case $(realpath "$found") in
    /home/* | /root/*) fail "The service cannot see $found in a home folder: name another in PYTHON." ;;
  esac
  # The unit hides GPUs unless it is opened, so a build for one would find none.
  [ "$gpu" ] || [ -e "$root/etc/systemd/system/spectune.service.d/gpu.conf" ] ||
    export SPECTUNE_BACKEND="${SPECTUNE_BACKEND:-cpu}"
  "$deploy/install-program.sh" "$root/opt/spectune"
fi

settings=$root/etc/spectune units=$root/etc/systemd/system
mkdir -p "$settings" "$units/spectune.service.d" "$units/spectune-worker.service.d" "$root/usr/local/bin"
ln -sf ../../../opt/spectune/bin/spectune "$root/usr/local/bin/spectune"
[ -e "$settings/config.toml" ] || install -m 644 "$deploy/config.toml" "$settings"
[ -e "$settings/api-key" ] ||
  (umask 077 && echo "# API keys, one a line, as KEY or KEY name=laptop. With none, no key is asked for." >"$settings/api-key")
[ -e "$settings/environment" ] || (umask 077 && echo "# HF_TOKEN=" >"$settings/environment")
for unit in spectune.service spectune-worker.service; do
  # The worker's unit may name the hosts that it lets in, so it is never replaced.
  [ "$unit" = spectune-worker.service ] && [ -e "$units/$unit" ] || install -m 644 "$deploy/$unit" "$units"
  [ -z "$gpu" ] || install -m 644 "$deploy/gpu.conf" "$units/$unit.d"
done
[ -z "$binds" ] || printf '[Service]\n%s' "$binds" >"$units/spectune.service.d/models.conf"
printf %s "$shared" | while IFS= read -r file; do share "$file"; done

[ -n "$root" ] || systemctl daemon-reload
echo "Installed. Name your models in $settings/config.toml, and then:"
echo "  sudo systemctl enable spectune && sudo systemctl restart spectune"
