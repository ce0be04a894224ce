#!/bin/sh
# Starts a rank that claims a machine of its own, so that NCCL lets it share a card with another.
NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"
