# shellcheck shell=bash
# Source this, as root on Debian, to start what the container tests need: podman, a registry and a base image.
# Everything lives in one scratch folder, listens on loopback, and goes with `stop_engine`.
engine=$(mktemp -d /tmp/engine.XXXXXX)
mkdir "$engine"/{net,docker}
echo '{}' >"$engine/auth.json"
export CONTAINERS_CONF=$engine/containers.conf CONTAINERS_STORAGE_CONF=$engine/storage.conf \
  REGISTRY_AUTH_FILE=$engine/auth.json DOCKER_CONFIG=$engine/docker DOCKER_HOST=unix://$engine/podman.sock

# The base image sees our own packages, so the Dockerfile's pip install finds its pins met, and skips 6 GB.
packages=$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')
cat >"$CONTAINERS_CONF" <<CONF
[containers]
netns = "host"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
volumes = ["$packages:/packages:ro"]
[network]
network_config_dir = "$engine/net"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "$engine/libpod"
CONF
cat >"$CONTAINERS_STORAGE_CONF" <<CONF
[storage]
driver = "overlay"
graphroot = "$engine/graph"
runroot = "$engine/run"
CONF

# shellcheck disable=SC2016  # $(REPO_URI) is apt's.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | head -1)
debootstrap --variant=minbase --include=python3 bookworm "$engine/root" "$mirror" >"$engine/debootstrap.log"
rm -f "$engine"/root/var/cache/apt/archives/*.deb "$engine"/root/usr/lib/python3.11/EXTERNALLY-MANAGED
mkdir -p "$engine/root/usr/lib/python3/dist-packages"
echo /packages >"$engine/root/usr/lib/python3/dist-packages/ours.pth"
ln -s /bin/false "$engine/root/usr/local/bin/g++" # Likewise, the build then downloads no compiler.
tar -C "$engine/root" -c . | podman import --quiet - localhost/base:test >/dev/null

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export SPOTSWEEP_BASE_IMAGE=localhost/base:test SPOTSWEEP_TEST_REGISTRY=127.0.0.1:$port \
  SPOTSWEEP_TEST_CERTIFICATE=$engine/tls.crt
htpasswd -Bbc "$engine/htpasswd" AWS test-token 2>/dev/null
openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1 \
  -keyout "$engine/tls.key" -out "$engine/tls.crt" 2>/dev/null
cat >"$engine/registry.yml" <<CONF
version: 0.1
storage: {filesystem: {rootdirectory: $engine/registry}}
http: {addr: "$SPOTSWEEP_TEST_REGISTRY", tls: {certificate: $engine/tls.crt, key: $engine/tls.key}}
auth: {htpasswd: {realm: ecr, path: $engine/htpasswd}}
CONF
env -u REGISTRY_AUTH_FILE docker-registry serve "$engine/registry.yml" >"$engine/registry.log" 2>&1 &
registry_pid=$!
SSL_CERT_FILE=$engine/tls.crt podman system service --time=0 "$DOCKER_HOST" >"$engine/podman.log" 2>&1 &
podman_pid=$!

stop_engine() {
  kill "$registry_pid" "$podman_pid"
  podman rm --all --force >/dev/null
  podman rmi --all --force >/dev/null
  umount "$engine/graph/overlay" 2>/dev/null || true
  rm -rf --one-file-system "$engine"
}
