#!/bin/bash
# Starts Ray on every node of the allocation, runs one keystitch command on it, and ends with that command's status:
#   sbatch --nodes 2 --gpus-per-node 4 keystitch.sbatch run ads.yaml --out /shared/ads \
#       --set train.workers=8 --set train.sharding=fsdp
# Every stage uses all the nodes, prepare included. With --dry-run, the job only checks the run and estimates its time.
# Every node must see keystitch's environment (activate it first), the inputs and --out. A requeued job resumes.
#SBATCH --job-name=keystitch
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail

if [[ $# -eq 0 ]]; then
    echo "error: give a keystitch command after the script's name, such as: run RECIPE --out DIR" >&2
    exit 2
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
step=(srun --overlap --whole --nodes=1 --ntasks=1)

# Another node looks the head up, since on the head itself its name may lead to loopback.
head_name=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
head=$("${step[@]}" --nodelist="${nodes[-1]}" python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$head_name")
port=$((20000 + SLURM_JOB_ID % 10000))

# Without a token, any user of the network could run code as you.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_ADDRESS="$head:$port"
export RAY_TMPDIR="/tmp/keystitch-$SLURM_JOB_ID"

# Slurm ends these steps with the job. `ray stop` would also end the Ray of your other jobs on the node.
start_ray() {
    "${step[@]}" --nodelist="$1" --output="slurm-$SLURM_JOB_ID-ray-$1.out" \
        sh -c 'exec ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" --object-store-memory=200000000 "$@"' sh "${@:2}" &
}
start_ray "${nodes[0]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$RAY_ADDRESS"
done

# keystitch checks and divides among its workers what the cluster has when it starts, so all nodes must be there.
if ! timeout 600 python - "${#nodes[@]}" <<'PYTHON'; then
import logging, sys, time
import ray

ray.init(logging_level=logging.ERROR)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)
PYTHON
    echo "error: Ray did not start on all ${#nodes[@]} nodes. See slurm-$SLURM_JOB_ID-ray-*.out." >&2
    exit 1
fi

exec keystitch "$@"
