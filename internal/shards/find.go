package shards

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/optstate/optstate/internal/text"
)

const (
	maxIndexBytes = 100 << 20
	namesShown    = 6
)

var (
	// A variant such as "fp16" goes before the last suffix of an index, and before or after a shard's number.
	indexName = regexp.MustCompile(`(?i)\.safetensors\.index(\.[^.]+)?\.json$`)
	shardName = regexp.MustCompile(`(?i)^(.*[-_.])(\d{1,6})([-_]of[-_])(\d{1,6})((\.[^.]+)?\.safetensors)$`)
)

// index says which file has each tensor.
type index struct {
	WeightMap map[string]string `json:"weight_map"`
}

func (x index) files() []string { return slices.Compact(slices.Sorted(maps.Values(x.WeightMap))) }

func readIndex(path string) (x index, err error) {
	if info, err := os.Stat(path); err == nil && info.Size() > maxIndexBytes {
		return x, invalid("%s is too large to be the index of a model", path)
	}
	contents, err := os.ReadFile(path)
	if err != nil {
		return x, err
	}
	decoded := text.Decode(contents)
	if err := json.Unmarshal([]byte(decoded), &x); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			err = fmt.Errorf("line %d: %w", 1+strings.Count(decoded[:syntax.Offset], "\n"), err)
		}
		return x, invalid("%s is not valid as the JSON index of a sharded model: %v", path, err)
	}
	if len(x.WeightMap) == 0 {
		return x, invalid(`%s is not the index of a sharded model, since it has no "weight_map"; `+
			`give the model's folder`, path)
	}
	files := x.files()
	for _, file := range files {
		if !filepath.IsLocal(file) {
			return x, invalid("%s names the file %.200q, which is not in its folder", path, file)
		}
		if strings.HasSuffix(file, ".bin") {
			return x, invalid("%s is the index of pickled files; save the model as safetensors", path)
		}
	}
	for _, sibling := range numbered(files[0]) {
		if !slices.Contains(files, sibling) {
			return x, invalid("%s has no tensor in %s, so it is the index of only part of the model", path, sibling)
		}
	}
	return x, nil
}

// numbered returns all the shards that a name such as model-00001-of-00003.safetensors speaks of.
func numbered(path string) (all []string) {
	parts := shardName.FindStringSubmatch(path)
	if parts == nil {
		return nil
	}
	count, _ := strconv.Atoi(parts[4]) // It has at most six digits.
	first := 1
	// Some tools begin there.
	if _, err := os.Stat(withNumber(parts, 0)); err == nil || strings.Trim(parts[2], "0") == "" {
		first = 0
	}
	for number := range count {
		all = append(all, withNumber(parts, first+number))
	}
	return all
}

func withNumber(parts []string, number int) string {
	width := min(len(parts[2]), len(parts[4]))
	if parts[2][0] != '0' && parts[4][0] != '0' {
		width = 1
	}
	return fmt.Sprintf("%s%0*d%s%s%s", parts[1], width, number, parts[3], parts[4], parts[5])
}

// models returns the indexes in a folder, and the safetensors files that none of those or no other shard stands for.
func models(dir string) (indexes, others []string, err error) {
	entries, err := os.ReadDir(dir)
	var covered []string
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(dir, entry.Name())
		switch {
		case strings.HasPrefix(name, ".") || slices.Contains(covered, path): // macOS leaves "._" files on other disks.
		case indexName.MatchString(name):
			indexes = append(indexes, path)
		case strings.EqualFold(filepath.Ext(name), ".safetensors"):
			others, covered = append(others, path), append(covered, numbered(path)...)
		}
	}
	return indexes, others, err
}

// findModel returns the one index or file that stands for the model in a folder.
func findModel(dir string) (string, error) {
	indexes, others, err := models(dir)
	if err != nil {
		return "", err
	}
	found := others
	if len(indexes) > 0 {
		// Other files, such as an optimizer's, do not count. One that an earlier save left under the same name does.
		found = slices.Clone(indexes)
		for _, path := range indexes {
			if whole := indexName.ReplaceAllString(path, "$1.safetensors"); slices.Contains(others, whole) {
				found = append(found, whole)
			}
		}
	}
	switch len(found) {
	case 0:
		return "", invalid("the folder %s has no .safetensors file; name the folder that has the model's, "+
			"or save it in that format", dir)
	case 1:
		return found[0], nil
	default:
		return "", invalid("the folder %s has more than one model: %s; name the file of one", dir, list(found))
	}
}

// CheckWhole refuses a file that is one shard of a model, as its name or an index beside it says.
func CheckWhole(path string) error {
	paths := []string{path}
	if target, err := filepath.EvalSymlinks(path); err == nil && target != path {
		paths = append(paths, target)
	}
	for _, path := range paths {
		dir, name := filepath.Dir(path), filepath.Base(path)
		all := numbered(filepath.Join(dir, name))
		indexes, _, _ := models(dir) // A file may be readable in a folder that is not.
		for _, indexPath := range indexes {
			if x, _ := readIndex(indexPath); len(all) == 0 && slices.Contains(x.files(), name) {
				all = x.files()
			}
		}
		rest := slices.DeleteFunc(all, func(other string) bool { return filepath.Base(other) == name })
		if len(rest) > 0 {
			return invalid("%s is one shard of a model, whose other tensors are in %s; "+
				"import the folder that has them all, "+
				"or its index file", path, list(rest))
		}
	}
	return nil
}

func list(paths []string) string {
	var names []string
	for _, path := range paths[:min(len(paths), namesShown)] {
		names = append(names, filepath.Base(path))
	}
	if len(paths) > namesShown {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), len(paths)-namesShown)
	}
	return strings.Join(names, ", ")
}
