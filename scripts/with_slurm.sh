#!/usr/bin/env bash
# Run a command beside a private two-node Slurm: scripts/with_slurm.sh COMMAND [ARGUMENT]...
# Needs root, and Debian's slurm-wlm, munge and iproute2. It has its own network, with nothing but loopback, and
# its own process ids, so every daemon ends with the command.
set -euo pipefail

if [ -z "${LAUNCHER_SLURM_INSIDE:-}" ]; then
  LAUNCHER_SLURM_INSIDE=1 exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo tells Slurm that there is no IPv4
hostname localhost

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
chmod 755 "$state"
mkdir "$state/controller" "$state/first" "$state/second"
mungekey --create --keyfile="$state/key"
munged --force --key-file="$state/key" --socket="$state/munge" --pid-file="$state/munge.pid" \
  --log-file="$state/munge.log" --seed-file="$state/seed"

export SLURM_CONF=$state/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=launcher
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$state/munge,cred_expire=10
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/node-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=first NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:4 State=UNKNOWN
NodeName=second NodeHostname=localhost NodeAddr=127.0.0.1 Port=6819 CPUs=2 Gres=gpu:4 State=UNKNOWN
PartitionName=single Nodes=first Default=YES State=UP
PartitionName=pair Nodes=first,second State=UP
CONF
# Slurm hands out any device file as a GPU.
for number in 0 1 2 3; do mknod "$state/gpu$number" c 1 3; done
echo "Name=gpu File=$state/gpu[0-3] Flags=nvidia_gpu_env" > "$state/gres.conf"
slurmctld
slurmd -N first
slurmd -N second

deadline=$((SECONDS + 60))
while [ "$SECONDS" -lt "$deadline" ]; do
  if [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 0.5
done
echo "Slurm did not start:" >&2
tail -n 20 "$state"/*.log >&2
exit 1
