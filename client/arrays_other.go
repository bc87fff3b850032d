//go:build !linux

package client

func newArray(size int) []byte { return make([]byte, size) }
