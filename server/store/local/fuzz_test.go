package local_test

import (
	"bytes"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
)

// FuzzLog overwrites part of a segment and cuts it short. Its records must then read back as they were written,
// all of them, or give a DamageError.
func FuzzLog(f *testing.F) {
	const path, records = "/data/v1/run/0000000000000002.log", 3
	contents := func(seq uint64) []byte { return bytes.Repeat([]byte{byte(seq), 0}, int(seq)*700) }
	whole := simdisk.New(1)
	files, err := local.OpenOn(whole, "/data")
	require.NoError(f, err)
	log, err := files.Create("run")
	require.NoError(f, err)
	require.NoError(f, log.Rebase(0, nil, func(io.Writer) error { return nil }))
	for seq := uint64(2); seq < 2+records; seq++ {
		record, err := log.Append(false)
		require.NoError(f, err)
		require.NoError(f, record.Write([]byte("label"), contents(seq)))
		require.NoError(f, record.Commit(contents(seq)[:9], nil))
	}
	require.NoError(f, log.Close())

	f.Add(uint16(8192+36), []byte{0xff, 0xff, 0xff, 0x7f}, uint16(0))
	f.Add(uint16(0), make([]byte, 8192), uint16(0))
	f.Add(uint16(12288), whole.Files()[path][8192:12288], uint16(0))
	f.Add(uint16(4100), []byte{1}, uint16(22000))
	f.Fuzz(func(t *testing.T, offset uint16, patch []byte, cut uint16) {
		disk := whole.Clone()
		segment := disk.Files()[path]
		sealsWere := bytes.Clone(segment[:8192])
		copy(segment[int(offset)%len(segment):], patch)
		file, err := disk.Open(path, true)
		require.NoError(t, err)
		require.NoError(t, file.Truncate(int64(max(0, len(segment)-int(cut)))))
		// With the newer seal gone, a damaged last record is what a crash leaves.
		least := uint64(1 + records)
		if !bytes.HasPrefix(disk.Files()[path], sealsWere) {
			least--
		}

		files, err := local.OpenOn(disk, "/data")
		require.NoError(t, err)
		log, err := files.Open("run")
		require.NoError(t, err)
		defer log.Close()
		err = errors.Join(log.Tail().Damage, log.Replay(1, log.Last(), func(record store.Record) error {
			label, data, err := record.Next()
			if err != nil {
				return err
			}
			require.Equal(t, "label", string(label))
			require.Equal(t, contents(record.Seq()), data)
			return nil
		}))
		if err != nil {
			require.ErrorAs(t, err, new(*store.DamageError))
			return
		}
		require.GreaterOrEqual(t, log.Last(), least)
		require.NoError(t, log.Notes(1, log.Last(), func(seq uint64, note []byte) error {
			require.Equal(t, contents(seq)[:9], note)
			return nil
		}))
	})
}
