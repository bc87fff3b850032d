//go:build linux

// Command driver runs the benchmark's Go contestants. It reads a job as JSON from standard input, and writes the
// times and the final parameters to standard output. The benchmark, which starts it, checks them.
//
//	driver client | crowd | in-process | raw | grpc | bare | passes | model-passes
//	driver echo | grpc-echo ADDRESS
//	driver bare ADDRESS DIRECTORY
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
)

var contestants = map[string]func(context.Context, *job) (*outcome, error){
	"client":       stepSessions,
	"crowd":        visitSessions,
	"in-process":   stepInProcess,
	"raw":          echoGradients,
	"grpc":         echoOverGRPC,
	"bare":         stepBare,
	"passes":       func(ctx context.Context, j *job) (*outcome, error) { return stepPasses(ctx, j, false) },
	"model-passes": func(ctx context.Context, j *job) (*outcome, error) { return stepPasses(ctx, j, true) },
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
	case len(args) == 2 && args[0] == "grpc-echo":
		return serveAsIs(args[1], echoMessages)
	case len(args) == 3 && args[0] == "bare":
		return serveBare(args[1], args[2])
	case len(args) != 1 || contestants[args[0]] == nil:
		return errors.New("usage: driver CONTESTANT, or driver SERVER ADDRESS [DIRECTORY]")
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
