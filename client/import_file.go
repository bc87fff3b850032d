package client

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/optstate/optstate/internal/shards"
)

// ImportFile is [Client.Import] for a path: a file, or the folder or the index file of a model that was saved in
// shards, as Transformers saves large ones.
func (c *Client) ImportFile(ctx context.Context, name, path string, options ImportOptions) (*Info, error) {
	layout, err := shards.Find(path)
	if _, unfit := errors.AsType[shards.Error](err); unfit {
		return nil, invalid("%v", err)
	} else if err != nil {
		return nil, err
	}
	if layout != nil {
		return c.Import(ctx, name, layout.Reader(), options)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return c.Import(ctx, name, file, options)
}

// checkWhole refuses an open file that is one shard of a model.
func checkWhole(r io.Reader) error {
	if file, isFile := r.(*os.File); isFile {
		if err := shards.CheckWhole(file.Name()); err != nil {
			return invalid("%v", err)
		}
	}
	return nil
}
