package local

import (
	"errors"
	"io/fs"
	"path/filepath"
	"strings"
)

// Size implements store.Store. It leaves out spares and files that are being written.
func (s *Store) Size(prefix string) (total int64, err error) {
	names, err := s.Names()
	if err != nil {
		return 0, err
	}
	for _, name := range names {
		dir, err := s.path(name)
		if err != nil || !strings.HasPrefix(name, prefix) {
			continue
		}
		size, err := s.sizeOfDirectory(dir)
		if err != nil {
			return 0, err
		}
		total += size
	}
	return total, nil
}

// sizeOfDirectory passes over what is pruned or deleted meanwhile.
func (s *Store) sizeOfDirectory(dir string) (total int64, err error) {
	files, err := s.fs.List(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, err
	}
	for _, file := range files {
		if strings.HasPrefix(file, tempPrefix) {
			continue
		}
		size, err := s.fs.Size(filepath.Join(dir, file))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return 0, err
		}
		total += size
	}
	return total, nil
}
