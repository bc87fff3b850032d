//go:build linux

// Command driver runs the benchmark's Go contestants. It reads a job as JSON from standard input, and writes the
// times and the final parameters to standard output. The benchmark, which starts it, checks them.
//
//	driver client | crowd | in-process | raw
//	driver echo ADDRESS
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
)

var contestants = map[string]func(context.Context, *job) (*outcome, error){
	"client":     stepSessions,
	"crowd":      visitSessions,
	"in-process": stepInProcess,
	"raw":        echoGradients,
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "echo":
		return serveEcho(args[1])
	case len(args) != 1 || contestants[args[0]] == nil:
		return errors.New("usage: driver CONTESTANT, or driver echo ADDRESS")
	}
	var j job
	if err := json.NewDecoder(os.Stdin).Decode(&j); err != nil {
		return err
	}
	result, err := contestants[args[0]](context.Background(), &j)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}
