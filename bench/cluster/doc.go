// Package cluster measures a fleet on etcd and MinIO. It needs the build tag "cluster", the programs that
// tools/install-cluster.sh installs, and root or user namespaces with ip, tc and nsenter. It runs in network
// namespaces of its own, with no route out: `make bench-cluster`.
package cluster
