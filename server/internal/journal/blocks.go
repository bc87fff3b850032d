package journal

import (
	"context"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/server/store"
)

// atOnce is how many blocks are read or copied together, which hides the latency of a bucket.
const atOnce = 16

// Store writes the blocks that are so far only in memory.
func (j Journal) Store(objects store.Objects) error {
	for _, block := range j.blocks {
		rows := block.unstored.Load()
		if rows == nil {
			continue
		}
		if err := store.WriteObject(objects, block.Name(), *rows); err != nil {
			return err
		}
		block.unstored.Store(nil)
	}
	return nil
}

// HasUnstored reports whether at least so many blocks are only in memory.
func (j Journal) HasUnstored(blocks int) bool {
	return len(j.blocks) >= blocks && !j.blocks[len(j.blocks)-blocks].IsStored()
}

// CopyTo stores the blocks in another session, and returns the journal as that session has it.
func (j Journal) CopyTo(from, to store.Objects) (Journal, error) {
	var copies errgroup.Group
	copies.SetLimit(atOnce)
	for _, block := range j.blocks {
		copies.Go(func() error {
			rows, err := block.Read(from)
			if err != nil {
				return err
			}
			return store.WriteObject(to, block.Name(), rows)
		})
	}
	if err := copies.Wait(); err != nil {
		return Journal{}, err
	}
	j.Partial = false // The other session's log holds nothing more.
	return FromStored(j.Stored())
}

// IsStored reports whether the block's object must exist.
func (b *Block) IsStored() bool { return b.unstored.Load() == nil }

// Read returns a block's rows.
func (b *Block) Read(objects store.Objects) ([]byte, error) {
	if rows := b.unstored.Load(); rows != nil {
		return *rows, nil
	}
	return store.ReadObject(objects, b.Name())
}

// Scan visits the rows from one step to another, both included, until visit returns false. A row is valid only during
// its visit. Blocks are never removed, so it needs no lock.
func (j Journal) Scan(ctx context.Context, objects store.Objects, first, last uint64, visit func(*Row) bool) error {
	blocks := slices.DeleteFunc(slices.Clone(j.blocks), func(b *Block) bool {
		return b.ref.GetLastStep() < first || b.ref.GetFirstStep() > last
	})
	stopped := false
	scan := func(rows []byte, through uint64) error {
		return decode(rows, func(row *Row) bool {
			if row.Step >= first && row.Step <= through {
				stopped = !visit(row)
			}
			return row.Step <= through && !stopped
		})
	}
	// Most callers stop within the first block, so reading ahead begins slowly.
	for ahead := 1; len(blocks) > 0; ahead = min(2*ahead, atOnce) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		batch := blocks[:min(ahead, len(blocks))]
		blocks = blocks[len(batch):]
		contents, errs := readAll(objects, batch)
		for i, block := range batch {
			if errs[i] != nil {
				return errs[i]
			}
			if err := scan(contents[i], min(last, block.ref.GetLastStep())); err != nil {
				return &store.DamageError{File: objects.Locate(block.Name()), Offset: -1, Cause: err.Error()}
			} else if stopped {
				return nil
			}
		}
	}
	return scan(j.tail.rows, last)
}

func readAll(objects store.Objects, blocks []*Block) ([][]byte, []error) {
	contents, errs := make([][]byte, len(blocks)), make([]error, len(blocks))
	var reads sync.WaitGroup
	for i, block := range blocks {
		reads.Go(func() { contents[i], errs[i] = block.Read(objects) })
	}
	reads.Wait()
	return contents, errs
}
