// Package s3 is the store in an S3-compatible bucket, which several servers may share. It relies on conditional
// writes alone, and on no clock or lease.
//
//	PREFIX/v1/heads/SESSION                    the owner, the floor and the list of snapshots
//	PREFIX/v1/log/SESSION/ORDER-SEQ            an entry: a record, a base or the session's deletion
//	PREFIX/v1/parts/SESSION/ORDER-SEQ-NONCE-N  4 MiB of a snapshot or of a large record
//	PREFIX/v1/objects/SESSION/ORDER-SEQ/NAME   an object of the session that began with entry SEQ
//	PREFIX/v2/format                           says that there is data of format 2
//	PREFIX/damaged/                            copies of objects that a recovery set aside
//
// ORDER counts down, so that a sorted listing begins with the newest. Integers are little-endian, and a checksum is
// the XXH3-64 of the bytes before it, seeded with the last element of the key.
//
//	head:   JSON | checksum 8
//	part:   bytes | checksum 8
//	entry:  the bytes after the parts | checksum 8 | JSON | length of the JSON 4 | checksum of those two 8
//	record: frames, each: label length 1 | data length 4 | label | data
//
// A commit goes in this order:
//
//  1. Upload the parts, under a nonce that no other attempt uses.
//  2. Create the entry with If-None-Match, so that each sequence number is committed once. If that fails,
//     read the entry: the nonce tells whose it is.
//  3. Read the head. Below the floor, the create may only have filled a place that pruning had emptied.
//  4. Acknowledge.
//
// The head is only ever replaced with If-Match. A takeover first writes its own name there, which stops the
// old owner's reads, snapshots and pruning, and then commits an empty record, which stops its commits. A base
// is entered in the head before any entry follows it. Pruning raises the floor before it deletes. A deleted
// session leaves a head that holds only its floor, where the numbers of the next session of that name begin.
//
// A copy of a whole session commits by replacing the head; copy.go says how it stays unseen until then.
package s3
