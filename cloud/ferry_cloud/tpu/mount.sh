# Usage, as root: DEVICE FOLDER ro|rw UID. Mounts a data disk now and at every boot. Safe to repeat.
set -eu
device=$1 folder=$2 mode=$3 uid=$4
if ! mountpoint -q "$folder"; then
  for _ in $(seq 30); do [ -e "$device" ] || sleep 1; done
  [ -e "$device" ] || { echo "$device did not appear" >&2; exit 1; }
  fresh=
  if [ -z "$(blkid -p -o value -s TYPE "$device")" ]; then
    # Blank means no signature of any kind and nothing but zeros in the first 16 MiB.
    if blkid -p "$device" >/dev/null || ! cmp -s -n 16777216 "$device" /dev/zero; then
      echo "$device holds partitions or data but no file system, so it was left untouched" >&2; exit 1
    fi
    [ "$mode" = rw ] || { echo "$device is blank and read-only: fill it from one VM first" >&2; exit 1; }
    mkfs.ext4 -q -m 0 "$device"
    fresh=1
  fi
  kind=$(blkid -p -o value -s TYPE "$device")
  uuid=$(blkid -p -o value -s UUID "$device")
  options=$mode,nofail
  [ "$mode$kind" != roext4 ] || options=$options,noload
  mkdir -p "$folder"
  mount -t "$kind" -o "$options" "$device" "$folder"
  grep -qs "^UUID=$uuid " /etc/fstab || echo "UUID=$uuid $folder $kind $options 0 0" >>/etc/fstab
  [ -z "$fresh" ] || chown "$uid" "$folder"
fi
[ "$mode" = rw ] || exit 0
# A user's uid can differ from one VM to the next. The marker belongs to the last one, and is handed over last.
# A disk without it goes by ferry's cache, or else by its own folder, which ferry gave to whoever formatted it.
cd "$folder"
marker=.ferry-owner-v1
for path in . ferry-cache "$marker"; do [ ! -e "$path" ] || last=$(stat -c %u "$path"); done
[ -e "$marker" ] || install -m 644 -o "$last" /dev/null "$marker"
if [ "$last" != "$uid" ] && [ "$last" != 0 ]; then
  find . -xdev -uid "$last" ! -path "./$marker" -exec chown -h "$uid" {} +
fi
chown -h "$uid" "$marker"
