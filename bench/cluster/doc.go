// Package cluster measures a fleet on etcd and MinIO. It needs the build tag "cluster", the programs that
// tools/install-cluster.sh installs, and root or user namespaces with ip, tc and nsenter. It runs in network
// namespaces of its own, with no route out.
//
//	go test -tags cluster -run '^$' -bench . -timeout 30m ./bench/cluster
package cluster
