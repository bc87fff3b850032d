package store

import (
	"encoding/binary"
	"fmt"
	"io"
	"regexp"

	"github.com/zeebo/xxh3"
)

// Objects are named runs of bytes that a session keeps beside its log, and that go when it is deleted. All methods
// may run at once, and beside those of the Log.
//
// A store does not check an object's bytes. On a shared store a deposed owner can still write and remove objects,
// so a name should imply its content, and an object should be removed only once no later owner can need it.
type Objects interface {
	// Create begins an object that is expected to have about so many bytes, or 0 if it is small.
	Create(name string, expected int64) (ObjectWriter, error)
	// Open fails with a DamageError, now or at the first read, if there is no such object.
	Open(name string) (ObjectReader, error)
	// List returns the objects in the order of their names.
	List() ([]Object, error)
	// Remove ignores names that do not exist. A crash may bring an object back.
	Remove(names ...string) error
	// Recycle is Remove, but the store may keep the room for a few minutes, to write new objects over it.
	Recycle(names ...string) error
	// Locate returns an object's path or URL, as a DamageError gives it.
	Locate(name string) string
	// BestSize returns the size at which a long run of bytes is best cut into objects.
	BestSize() int64
}

// Object describes a committed object.
type Object struct {
	Name  string
	Bytes int64
}

// ObjectWriter writes one object. It must end with Commit or Abort.
type ObjectWriter interface {
	// Write is fastest with large slices whose address, length and place in the object are multiples of 4 KiB.
	io.Writer
	// Commit makes the object durable under its name, in place of any other. It is there whole or not at all.
	Commit() error
	Abort()
}

// ObjectReader reads one object, for one goroutine at a time.
type ObjectReader interface {
	// ReadAt fills p, or fails. To read past the end is a DamageError. Alignment helps as it does in writing.
	ReadAt(p []byte, offset int64) error
	Size() (int64, error)
	Close()
}

var objectName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{0,127}$`)

// CheckObjectName refuses a name that not every store can hold.
func CheckObjectName(name string) error {
	if !objectName.MatchString(name) {
		return fmt.Errorf("%.200q cannot name an object", name)
	}
	return nil
}

const objectChecksumSize = 8

func objectChecksum(name string, data []byte) uint64 {
	return xxh3.HashSeed(data, xxh3.HashString(name))
}

// WriteObject stores data, followed by its XXH3-64 seeded with the name's.
func WriteObject(objects Objects, name string, data []byte) error {
	writer, err := objects.Create(name, 0)
	if err != nil {
		return err
	}
	for _, piece := range [][]byte{data, binary.LittleEndian.AppendUint64(nil, objectChecksum(name, data))} {
		if _, err := writer.Write(piece); err != nil {
			writer.Abort()
			return err
		}
	}
	return writer.Commit()
}

// ReadObject returns what WriteObject stored, or a DamageError if it is missing or changed.
func ReadObject(objects Objects, name string) ([]byte, error) {
	reader, err := objects.Open(name)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	size, err := reader.Size()
	if err != nil {
		return nil, err
	}
	object := make([]byte, max(size, objectChecksumSize))
	if err := reader.ReadAt(object, 0); err != nil {
		return nil, err
	}
	data, checksum := object[:len(object)-objectChecksumSize], object[len(object)-objectChecksumSize:]
	if binary.LittleEndian.Uint64(checksum) != objectChecksum(name, data) {
		return nil, &DamageError{File: objects.Locate(name), Offset: -1, Cause: "the object fails its checksum"}
	}
	return data, nil
}
