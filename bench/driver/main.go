// Command driver runs the benchmark's Go contestants. It reads a job as JSON from standard input, and writes the
// times and the final parameters to standard output. The benchmark, which starts it, checks them.
//
//	driver client | crowd | in-process | raw | grpc | passes | model-passes
//	driver echo | grpc-echo ADDRESS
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
	"passes":       func(ctx context.Context, j *job) (*outcome, error) { return stepBare(ctx, j, false) },
	"model-passes": func(ctx context.Context, j *job) (*outcome, error) { return stepBare(ctx, j, true) },
}

var servers = map[string]func(address string) error{"echo": serveEcho, "grpc-echo": serveGRPCEcho}

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	if len(args) == 2 && servers[args[0]] != nil {
		return servers[args[0]](args[1])
	}
	if len(args) != 1 || contestants[args[0]] == nil {
		return errors.New("usage: driver CONTESTANT, or driver SERVER ADDRESS")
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
