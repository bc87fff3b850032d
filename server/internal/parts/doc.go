// Package parts keeps the values of saved states in a session's objects, so that the server never holds a state.
//
// A tensor, or each shard of it, is cut into blocks of 4 MiB. A manifest gives each block's checksum, and the part
// and offset where it lies. A block whose checksum is in the previous manifest is not written again. Every read
// checks the blocks that it uses.
//
// One writer's parts are a pack, which is kept or removed as a whole:
//
//	part-SEQ-NONCE-N    part N of a pack that the session's owner began after entry SEQ
//	share-SEQ-NONCE-N   the same, written on any node under the ticket for entry SEQ
//	share-SEQ-NONCE-m   the manifest of that pack, which the owner merges into the save's
//	ticket-SEQ-m        the manifest of the state at entry SEQ, for the nodes that write or read under its ticket
//
// A save goes in this order:
//
//  1. Write the parts, and make them durable.
//  2. Commit a record with the manifest.
//  3. Acknowledge.
//
// So a crash leaves at worst a pack that nothing names. A pack is removed once no kept manifest names it, nothing
// in this process has pinned it, and no save can come to name it. For a shared pack that means that the state has
// changed since its ticket, which a commit checks too. Neither needs a clock, and a deposed owner knows only lower
// numbers than its successor uses.
package parts
