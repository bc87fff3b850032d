package statefile

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/safetensors"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	// pythonMagic begins harness state that the Python client has written as MessagePack.
	pythonMagic = "\x93optstate\x01"
	// wholeModel stands for all tensors of a state that describes no modules.
	wholeModel = "model"
)

// weight is an entry of a module's state_dict().
type weight struct {
	key string
	// tensor is empty if the state does not hold it.
	tensor string
	// half is set if the module's type is narrower than the tensor's.
	half pb.DType
}

// WeightsFile is one module's tensors, laid out as a plain safetensors file. The state must stay retained until it has
// been written.
type WeightsFile struct {
	Size int64
	// Excluded counts the module's tensors that the state does not hold.
	Excluded int

	header []byte
	parts  []part
}

// Weights lays out a module as its state_dict() has it. Tied weights are written once, under their first key, which is
// how safetensors and Transformers expect them.
func Weights(held *state.State, module string) (*WeightsFile, error) {
	weights, err := weightsOf(held, module)
	if err != nil {
		return nil, err
	}
	file, written := &WeightsFile{}, map[string]bool{}
	for _, w := range weights {
		if w.tensor == "" {
			file.Excluded++
			continue
		}
		index, found := held.Find(w.tensor)
		if !found {
			return nil, fault.Invalid("%.600q of the module %q is the tensor %.600q, which this state lacks",
				w.key, module, w.tensor)
		}
		if !written[w.tensor] {
			written[w.tensor] = true
			file.parts = append(file.parts, weightPart(w, &held.Tensors[index]))
		}
	}
	// Wide types come first, so that every tensor is aligned for readers that map the file.
	slices.SortStableFunc(file.parts, func(a, b part) int { return tensor.Size(b.DType) - tensor.Size(a.DType) })
	header := safetensors.Header{Metadata: map[string]string{"format": "pt"}}
	for _, p := range file.parts {
		header.Entries = append(header.Entries, p.Entry)
		file.Size += p.Bytes
	}
	file.header, err = header.Encode()
	file.Size += int64(len(file.header))
	return file, err
}

func weightPart(w weight, t *state.Tensor) part {
	entry := safetensors.Entry{Name: w.key, DType: t.DType, Shape: t.Shape, Bytes: t.Bytes()}
	if w.half != 0 && (t.DType == tensor.Float32 || t.DType == tensor.Float64) {
		entry.DType, entry.Bytes = w.half, 2*t.Count
	}
	return part{Entry: entry, tensor: t}
}

// Write writes the whole file.
func (f *WeightsFile) Write(w io.Writer) error {
	if _, err := w.Write(f.header); err != nil {
		return err
	}
	var narrowed []byte
	for _, p := range f.parts {
		err := p.tensor.Scan(state.Parameters, func(data []byte, _ int64) error {
			if p.DType != p.tensor.DType {
				size := 2 * len(data) / tensor.Size(p.tensor.DType)
				narrowed = slices.Grow(narrowed[:0], size)[:size]
				tensor.Narrow(narrowed, p.DType, data, p.tensor.DType) // What overflows does so in the module too.
				data = narrowed
			}
			_, err := w.Write(data)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func weightsOf(held *state.State, module string) ([]weight, error) {
	modules, err := describedModules(held.Extra)
	if err != nil {
		return nil, fault.Invalid("the modules in the state's harness state cannot be read: %.200v", err)
	}
	weights, found := modules[module]
	switch {
	case found:
		return weights, nil
	case len(modules) > 0:
		return nil, fault.Invalid("the state has no module %.130q; it has %.130q",
			module, slices.Sorted(maps.Keys(modules))[:min(len(modules), 20)])
	case modules != nil:
		return nil, fault.Invalid("the state records no module; have the script attach its model, and run it once more")
	}
	return undescribedWeights(held, module)
}

// undescribedWeights finds a module by the names of the tensors, as in a pytree or an imported file.
func undescribedWeights(held *state.State, module string) ([]weight, error) {
	var weights, all []weight
	for _, t := range held.Tensors {
		if key, within := strings.CutPrefix(t.Name, module+"/"); within {
			weights = append(weights, weight{key: key, tensor: t.Name})
		}
		all = append(all, weight{key: t.Name, tensor: t.Name})
	}
	switch {
	case len(weights) > 0:
		return weights, nil
	case held.IsSaved() && len(held.Extra) > 0: // Its tensors include the optimizer's.
		return nil, fault.Invalid("the state records no modules, and no tensor's name begins with %.130q; "+
			"`optstate show` lists the names", module+"/")
	case module != wholeModel:
		return nil, fault.Invalid("the state records no modules, so there is no %.130q; "+
			"ask for %q to get all of its tensors",
			module, wholeModel)
	}
	return all, nil
}

// describedModules reads the one part of harness state that the server knows. It is the entry "modules" of a
// top-level map: {module: {key: tensor}}, where a tensor is a name, a name and a half-precision type, or nil. Without
// that entry, it returns nil.
func describedModules(extra []byte) (map[string][]weight, error) {
	packed, isPython := bytes.CutPrefix(extra, []byte(pythonMagic))
	if !isPython {
		return nil, nil
	}
	in := msgpack.NewDecoder(bytes.NewReader(packed))
	entries, _ := in.DecodeMapLen() // Any other value describes no modules.
	for range entries {
		key, err := in.DecodeRaw()
		if err != nil {
			return nil, err
		}
		if string(key) == "\xa7modules" {
			return readModules(in)
		}
		if err := in.Skip(); err != nil {
			return nil, err
		}
	}
	return nil, nil
}

func readModules(in *msgpack.Decoder) (map[string][]weight, error) {
	modules := map[string][]weight{}
	err := eachEntry(in, func(module string) error {
		modules[module] = nil
		return eachEntry(in, func(key string) error {
			w, err := readWeight(in, key)
			modules[module] = append(modules[module], w)
			return err
		})
	})
	return modules, err
}

// eachEntry has readValue read the value of each key of a map, in order.
func eachEntry(in *msgpack.Decoder, readValue func(key string) error) error {
	entries, err := in.DecodeMapLen()
	for ; entries > 0 && err == nil; entries-- {
		var key string
		key, err = in.DecodeString()
		if err == nil {
			err = readValue(key)
		}
	}
	return err
}

func readWeight(in *msgpack.Decoder, key string) (w weight, err error) {
	w.key = key
	code, err := in.PeekCode()
	if err != nil {
		return w, err
	}
	const pair = 0x92
	if code != pair {
		w.tensor, err = in.DecodeString() // Nil reads as an empty name.
		return w, err
	}
	var both [2]string
	if err := in.Decode(&both); err != nil {
		return w, err
	}
	w.tensor = both[0]
	w.half = map[string]pb.DType{"float16": tensor.Float16, "bfloat16": tensor.BFloat16}[both[1]]
	if w.half == 0 {
		return w, errors.New("a type is neither float16 nor bfloat16")
	}
	return w, nil
}
