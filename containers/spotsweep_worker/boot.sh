#!/bin/bash
# The instance's user data. boot.py sets the region and the variables below.
set -euo pipefail
: "${DEADLINE:?}" "${IMAGE:?}" "${FOLDER:?}" "${LAUNCH:?}" "${VOLUME_URL:?}" "${VOLUME_GIB:?}" "${LOG_URL:?}" "${GPU:?}"
root=${SPOTSWEEP_ROOT:-}  # Empty on an instance.
log=$root/var/log/spotsweep.log
disk=$root/mnt/spotsweep
local_disk=$root/opt/dlami/nvme  # Where the AMI mounts the instance store, if the instance has one.

ship_log() { tail -c 5000000 "$log" | timeout 60 aws s3 cp --only-show-errors - "$LOG_URL"; }

finish() {
  set +e
  trap '' TERM INT
  timeout 110 docker stop --time 100 spotsweep >/dev/null 2>&1
  jobs -p | xargs -r kill 2>/dev/null
  ship_log
  tail -n 40 "$log" >&3  # To the console, in case S3 is what cannot be reached.
  umount "$disk"
  poweroff
}
exec 3>&1
trap finish EXIT
trap 'exit 143' TERM INT
exec >>"$log" 2>&1

# The deadline comes first. It is an enabled timer, so that it survives a reboot.
cat >"$root/etc/systemd/system/spotsweep-deadline.service" <<UNIT
[Service]
Type=oneshot
ExecStart=/usr/bin/systemctl poweroff --no-block
UNIT
cat >"$root/etc/systemd/system/spotsweep-deadline.timer" <<UNIT
[Timer]
OnCalendar=$(date -u -d "@$DEADLINE" '+%Y-%m-%d %H:%M:%S') UTC
AccuracySec=1s
Persistent=true
[Install]
WantedBy=timers.target
UNIT
systemctl daemon-reload
systemctl enable --now spotsweep-deadline.timer

# This script does not run again after a reboot, which would leave the machine idle. cloud-init runs this one.
printf '#!/bin/sh\npoweroff\n' | install -D /dev/stdin "$root/var/lib/cloud/scripts/per-boot/spotsweep"

fail() { echo "spotsweep: $*"; exit 1; }
[ "$(date +%s)" -lt "$DEADLINE" ] || fail "the deadline has already passed"
for tool in aws docker blkid mkfs.ext4; do command -v "$tool" >/dev/null || fail "this AMI has no $tool"; done
while sleep 30; do ship_log || true; done &

# The instance store is free, and several times as fast as gp3. It takes the image and the data if it has room.
options=(--detach --name spotsweep --stop-timeout 100 --volume "$disk:/disk" --env AWS_DEFAULT_REGION)
if mountpoint -q "$local_disk" && [ "$(df --output=avail -BG "$local_disk" | tr -dc 0-9)" -gt "$VOLUME_GIB" ]; then
  systemctl stop docker.socket docker containerd || true
  for name in docker containerd; do
    mkdir -p "$local_disk/$name" "$root/var/lib/$name"
    mount --bind "$local_disk/$name" "$root/var/lib/$name"
  done
  install -d -o 1000 -g 1000 "$local_disk/data"
  options+=(--volume "$local_disk/data:/disk/data")
fi

pull() { aws ecr get-login-password | docker login --username AWS --password-stdin "${IMAGE%%/*}" && docker pull -q "$IMAGE"; }
systemctl start docker
{ pull || { sleep 5; pull; } || { sleep 5; pull; }; } &
pulling=$!

# The controller attaches the volume once we are running. NVMe names come in any order, so go by its id.
device=
while [ ! -b "$device" ]; do
  [ "$SECONDS" -lt 600 ] || fail "no volume was attached within ten minutes"
  if volume=$(aws s3 cp --only-show-errors "$VOLUME_URL" - 2>/dev/null) && [[ $volume =~ vol-([0-9a-f]+) ]]; then
    device=$root/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_vol${BASH_REMATCH[1]}
  fi
  [ -b "$device" ] || sleep 2
done

# blkid gives 2 for a blank device. Any other failure says nothing about what is on it.
found=0
blkid -p "$device" || found=$?
if [ "$found" = 2 ] && [[ $volume == *'"new":true'* ]]; then
  mkfs.ext4 -q -m 0 "$device"
elif [ "$found" != 0 ]; then
  fail "$device should hold checkpoints, but blkid finds no filesystem ($found); it is left as it is"
fi
mkdir -p "$disk"
mount "$device" "$disk"
install -d -o 1000 -g 1000 "$disk" "$disk/data"

wait "$pulling" || fail "could not pull $IMAGE"
arguments=("$FOLDER" "$LAUNCH" /disk)
if [ "$GPU" = true ]; then
  options+=(--gpus all)
  arguments+=(--gpu)
fi
docker run "${options[@]}" "$IMAGE" "${arguments[@]}"
docker logs --follow spotsweep &
wait $!  # Unlike a command in the foreground, this lets a signal through to the trap.
echo "spotsweep: the container exited with $(docker wait spotsweep)"
