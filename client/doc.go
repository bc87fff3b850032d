// Package client is the Go client of an optstate server.
//
// [Connect] returns a [Client]. [Client.Create] and [Client.Open] return a [Session], which keeps a copy
// of the parameters and sends gradients with [Session.Step]. [Client.Handle] reaches a session's
// checkpoints and history without downloading anything.
//
// Every call reconnects and repeats itself under one request id, so a restart of the server is only a slow
// call. A call that fails has changed nothing, unless its error matches [ErrOutcomeUnknown].
package client
