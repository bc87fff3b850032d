package store

// SharedLog is the Log of a store that several servers use at once.
//
// Opening one takes the session over, by committing a record with no frames and no note. From then on every
// earlier Log of that name is deposed: it commits nothing more, and whatever else it does is harmless.
// ErrUnknown always comes with ErrConflict, since only a single writer may overrule an entry that is in doubt.
type SharedLog interface {
	Log
	// Confirm returns ErrConflict if the log was deposed before the call. After nil, whatever was read from
	// the log before the call was current. It may run beside any other method.
	Confirm() error
	// Delete removes the session, unless the log is deposed. It may follow Close.
	Delete() error
}

// SharedStore is a store that several servers use at once.
type SharedStore interface {
	Store
	// Objects returns a session's objects without taking it over.
	Objects(name string) (Objects, error)
}
