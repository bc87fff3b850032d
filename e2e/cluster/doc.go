// Package cluster tests fleets of real nodes on etcd and MinIO. It needs the build tag "cluster", and the
// programs that tools/install-cluster.sh installs.
package cluster
