#!/usr/bin/env bash
# Installs what the lab needs: Debian packages (as root), and into .lab/ libnccl, Pythons, Kubernetes, a kernel.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ "$(id -u)" != 0 ]; then
    echo "Not root: the tests that need a lab will skip." >&2
    exit
fi

packages=(
    clustershell gcc git iproute2 libc6-dev nftables openssh-client openssh-server procps python3 tcsh util-linux zsh
    openmpi-bin pdsh
    busybox-static cpio ibverbs-providers kmod libibverbs-dev perftest qemu-system-x86
    chromium cron curl fonts-dejavu-core prometheus prometheus-node-exporter systemd
    libslurm-dev munge slurm-client slurmctld slurmd openssl
)
if command -v apt-get >/dev/null && ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    # The lab starts its own daemons. Installing must not start one that the network can reach.
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        trap 'rm /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin /usr/sbin/policy-rc.d
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi

# One from before NCCL changed its rules for interfaces, and one from after.
for version in 2.21.5 2.30.7; do
    [ -d ".lab/nccl-$version" ] ||
        .venv/bin/pip install --quiet --no-deps --target ".lab/nccl-$version" "nvidia-nccl-cu12==$version"
done

for wanted in oldest=python=3.8 newest=python; do
    if [ ! -x ".lab/python-${wanted%%=*}/bin/python" ] && command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$PWD/.lab/python-${wanted%%=*}" --channel conda-forge "${wanted#*=}"
    fi
done

if [ ! -x .lab/kubernetes/bin/kube-apiserver ] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.lab/kubernetes" --channel conda-forge \
        kubernetes-server kubernetes-client etcd
fi

# AMD's own libraries, which judge the model of HIP and the test trees.
for wanted in hip=hip-runtime-amd=6.3.3 rocm-smi=rocm-smi=7.0.2; do
    if [ ! -d ".lab/${wanted%%=*}/lib" ] && command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$PWD/.lab/${wanted%%=*}" --channel conda-forge "${wanted#*=}"
    fi
done

# Debian's kernel, unpacked and not installed: guests boot it for its Soft-RoCE.
if [ ! -d .lab/kernel ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')
    rm -rf .lab/download
    mkdir .lab/download
    (cd .lab/download && apt-get download -qq -o APT::Sandbox::User=root "$image" && dpkg -x ./*.deb . && rm ./*.deb)
    depmod -b .lab/download "$(ls .lab/download/lib/modules)"
    mv .lab/download .lab/kernel
fi
