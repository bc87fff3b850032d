// Package local is the store in a directory.
//
//	DATA/lock
//	DATA/v2                                             an empty file, which says that there is data of format 2
//	DATA/v1/SESSION/SEQ-stepSTEP-CHECKSUM.safetensors   a snapshot; CHECKSUM is the XXH3-64 of the file
//	DATA/v1/SESSION/SEQ.log                             a segment of records, from entry SEQ on
//	DATA/v1/SESSION/NAME.bin                            an object
//	DATA/v1/SESSION/backup                              in a backup: the number of its last entry
//	DATA/v1/SESSION/contents, .new-NAME                 while a backup is being replaced; see copy.go
//	DATA/damaged/                                       files that a recovery set aside
//
// A segment is two seal blocks of 4 KiB, then records. Integers are little-endian.
//
//	seal:    "OPTSLOG1" | salt 8 | first 8 | last 8 | end 8 | chain 8 | length 8 | summary … | XXH3-64 8
//	frame:   kind 1 | label length 1 | 0 0 | data length 4 | chain 8 | label | data
//	record:  begin frame (label: seq 8, nonce 8), data frames, commit frame (label: seq 8, checksum of the note 8;
//	         data: the note), then zeros up to a block boundary
//
// A frame's chain is the XXH3-64 of the previous frame's chain (at first, the salt), its own first 8 bytes,
// the XXH3-64 of its data, and its label. So a commit frame checks its whole record and all before it,
// and bytes left by an abandoned attempt never pass for current.
//
// A commit goes in this order:
//
//  1. Write the record, into blocks that no earlier commit uses.
//  2. Sync.
//  3. Overwrite the older seal with one that names this record as the last. The next sync, an idle timer
//     or Close makes it durable, so a crash can tear only one seal.
//  4. Acknowledge.
//
// A bad record at or before the seal is damage. After the seal, a whole record counts and a bad one is a
// torn write. Files appear under their names only when whole: temporary name, sync, rename, sync the
// directory. So do sessions. A new file may be written over a pruned one; a segment's fresh salt keeps the old
// records in it from counting.
package local
