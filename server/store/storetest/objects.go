package storetest

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/store"
)

func requireObjects(t *testing.T, objects store.Objects, want ...store.Object) {
	t.Helper()
	list, err := objects.List()
	require.NoError(t, err)
	require.Equal(t, want, list)
}

func writeRaw(t *testing.T, objects store.Objects, name string, data []byte) {
	t.Helper()
	writer, err := objects.Create(name, int64(len(data)))
	require.NoError(t, err)
	for _, piece := range [][]byte{data[:100], data[100:]} {
		_, err = writer.Write(piece)
		require.NoError(t, err)
	}
	require.NoError(t, writer.Commit())
}

func testObjects(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	log, err := s.Create("run")
	require.NoError(t, err)
	require.NoError(t, store.WriteObject(log.Objects(), "early", []byte("before the base")))
	require.NoError(t, log.Rebase(0, nil, Writing([]byte("base"))))
	require.NoError(t, log.Close())

	log = Open(t, s, "run")
	defer log.Close()
	objects := log.Objects()
	early, err := store.ReadObject(objects, "early")
	require.NoError(t, err)
	assert.Equal(t, "before the base", string(early))

	aborted, err := objects.Create("aborted", 0)
	require.NoError(t, err)
	_, err = aborted.Write([]byte("lost"))
	require.NoError(t, err)
	aborted.Abort()
	writeRaw(t, objects, "early", Bytes(1, 300_000))
	requireObjects(t, objects, store.Object{Name: "early", Bytes: 300_000})

	require.NoError(t, objects.Recycle("early", "absent"))
	data := Bytes(2, 200_000)
	writeRaw(t, objects, "late", data)
	requireObjects(t, objects, store.Object{Name: "late", Bytes: 200_000})
	reader, err := objects.Open("late")
	require.NoError(t, err)
	defer reader.Close()
	got := make([]byte, 1000)
	require.NoError(t, reader.ReadAt(got, 199_000))
	assert.True(t, bytes.Equal(data[199_000:], got))

	var damage *store.DamageError
	require.ErrorAs(t, reader.ReadAt(got, 199_001), &damage)
	require.ErrorAs(t, reader.ReadAt(got, 300_000), &damage)
	_, err = store.ReadObject(objects, "early")
	require.ErrorAs(t, err, &damage)
	_, err = store.ReadObject(objects, "late")
	require.ErrorAs(t, err, &damage, "it was written without a checksum")
	assert.Equal(t, objects.Locate("late"), damage.File)
	_, err = objects.Create("../outside", 0)
	require.Error(t, err)

	require.NoError(t, log.Rebase(0, nil, Writing([]byte("recovered"))))
	_, err = log.SetAside([]*store.DamageError{damage}, log.Last())
	require.NoError(t, err)
	requireObjects(t, objects)
}

func testObjectsOfDeletedSessions(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	for _, name := range []string{"first", "second"} {
		log := Create(t, s, "run", name)
		requireObjects(t, log.Objects())
		require.NoError(t, store.WriteObject(log.Objects(), name, nil))
		require.NoError(t, log.Rebase(1, nil, Writing([]byte("later"))))
		require.NoError(t, log.Prune(log.Last(), nil))
		require.NoError(t, log.Close())

		log = Open(t, s, "run")
		requireObjects(t, log.Objects(), store.Object{Name: name, Bytes: 8})
		require.NoError(t, log.Close())
		require.NoError(t, s.Delete("run"))
	}
}
