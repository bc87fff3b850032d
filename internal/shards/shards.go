// Package shards reads a model that was saved as several safetensors files as if it were one file.
package shards

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/optstate/optstate/internal/safetensors"
)

// Error says why files do not make one model.
type Error string

func (e Error) Error() string { return string(e) }

func invalid(format string, args ...any) error { return Error(fmt.Sprintf(format, args...)) }

// Layout is one safetensors file: a header, and then ranges of other files.
type Layout struct {
	Header []byte  `json:"header"`
	Ranges []Range `json:"ranges"`
}

// Range is part of a file.
type Range struct {
	Path   string `json:"path"`
	Offset int64  `json:"offset"`
	Length int64  `json:"length"`
}

// Find takes a model's folder, its index file, or any other file. It returns nil for a file that is to be read as it
// is, and refuses one shard of several.
func Find(path string) (*Layout, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, nil //nolint:nilerr // Opening it says what is wrong.
	}
	if info.IsDir() {
		path, err = findModel(path)
		if err != nil {
			return nil, err
		}
	}
	switch all := numbered(path); {
	case strings.EqualFold(filepath.Ext(path), ".json"):
		return fromIndex(path)
	case !info.IsDir():
		return nil, CheckWhole(path)
	case len(all) > 1:
		layout, _, err := merge(all)
		return layout, err
	default:
		file, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		return &Layout{Ranges: []Range{{Path: path, Length: file.Size()}}}, nil
	}
}

func fromIndex(path string) (*Layout, error) {
	x, err := readIndex(path)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, file := range x.files() {
		paths = append(paths, filepath.Join(filepath.Dir(path), file))
	}
	layout, homes, err := merge(paths)
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(x.WeightMap)) {
		if file := x.WeightMap[name]; homes[name] != filepath.Join(filepath.Dir(path), file) {
			return nil, invalid("%s places the tensor %.600q in %s, which does not have it; "+
				"are they from the same save?", path, name, file)
		}
	}
	return layout, nil
}

// merge also returns the file of each tensor.
func merge(paths []string) (layout *Layout, homes map[string]string, err error) {
	missing := slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		_, err := os.Stat(path)
		return !errors.Is(err, fs.ErrNotExist)
	})
	if len(missing) > 0 {
		return nil, nil, invalid("the model in %s is not whole: it lacks %s", filepath.Dir(missing[0]), list(missing))
	}
	layout, homes = &Layout{}, map[string]string{}
	merged := safetensors.Header{Metadata: map[string]string{}}
	for _, path := range paths {
		header, values, err := readShard(path)
		if err != nil {
			return nil, nil, err
		}
		for _, entry := range header.Entries {
			if other, taken := homes[entry.Name]; taken {
				return nil, nil, invalid("the tensor %.600q is in both %s and %s", entry.Name, other, path)
			}
			homes[entry.Name] = path
		}
		maps.Copy(merged.Metadata, header.Metadata)
		merged.Entries, layout.Ranges = append(merged.Entries, header.Entries...), append(layout.Ranges, values)
	}
	layout.Header, err = merged.Encode()
	return layout, homes, err
}

func readShard(path string) (*safetensors.Header, Range, error) {
	values := Range{Path: path}
	file, err := os.Open(path)
	if err != nil {
		return nil, values, err
	}
	defer file.Close()
	header, err := safetensors.ReadHeader(file)
	if err != nil {
		return nil, values, invalid("%s: %v", path, err)
	}
	for _, entry := range header.Entries {
		values.Length += entry.Bytes
	}
	values.Offset, err = file.Seek(0, io.SeekCurrent)
	size, sizeErr := file.Seek(0, io.SeekEnd)
	if err := errors.Join(err, sizeErr); err != nil {
		return nil, values, err
	}
	if want := values.Offset + values.Length; size != want {
		return nil, values, invalid("%s has %d bytes, but its header describes %d; was it copied whole?", path, size,
			want)
	}
	return header, values, nil
}

// Reader returns the one file. It keeps none open.
func (l *Layout) Reader() *io.SectionReader {
	size := int64(len(l.Header))
	for _, r := range l.Ranges {
		size += r.Length
	}
	return io.NewSectionReader(l, 0, size)
}

// ReadAt implements io.ReaderAt.
func (l *Layout) ReadAt(p []byte, offset int64) (int, error) {
	done := copy(p, l.Header[min(offset, int64(len(l.Header))):])
	offset = max(0, offset-int64(len(l.Header)))
	for _, r := range l.Ranges {
		if count := int(min(r.Length-offset, int64(len(p)-done))); count > 0 {
			if err := r.read(p[done:done+count], offset); err != nil {
				return done, err
			}
			done += count
		}
		offset = max(0, offset-r.Length)
	}
	if done < len(p) {
		return done, io.EOF
	}
	return done, nil
}

func (r Range) read(p []byte, offset int64) error {
	file, err := os.Open(r.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.ReadAt(p, r.Offset+offset); err != nil {
		return invalid("%s could not be read to its end: %v", r.Path, err)
	}
	return nil
}
