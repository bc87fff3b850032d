package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const (
	envAnnotation = "optstate_env"
	// exclusiveAnnotation is where cobra notes MarkFlagsMutuallyExclusive.
	exclusiveAnnotation = "cobra_annotation_mutually_exclusive"
)

func envName(words string) string {
	return strings.ToUpper(strings.NewReplacer("-", "_", " ", "_").Replace(words))
}

// shareEnv gives the flags that a command has so far a variable without the command's name, such as
// OPTSTATE_TOKEN. It is for settings of a whole deployment.
func shareEnv(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { nameEnv(cmd, flag, "optstate") })
}

// bindEnv gives every other flag a variable of its own, such as OPTSTATE_DELETE_YES, so that one that was
// meant for one command changes no other.
func bindEnv(cmd *cobra.Command) {
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { nameEnv(cmd, flag, cmd.CommandPath()) })
	for _, child := range cmd.Commands() {
		bindEnv(child)
	}
}

func nameEnv(cmd *cobra.Command, flag *pflag.Flag, scope string) {
	if flag.Annotations[envAnnotation] == nil {
		name := envName(scope + " " + flag.Name)
		flag.Usage += " [$" + name + "]"
		_ = cmd.Flags().SetAnnotation(flag.Name, envAnnotation, []string{name}) // The flag exists.
	}
}

// applyEnv sets the flags that the command line leaves open. An empty variable counts as unset.
func applyEnv(cmd *cobra.Command) (err error) {
	flags := cmd.Flags()
	var outranked []string
	flags.Visit(func(flag *pflag.Flag) {
		outranked = append(outranked, flag.Name)
		for _, rivals := range flag.Annotations[exclusiveAnnotation] {
			outranked = append(outranked, strings.Fields(rivals)...)
		}
	})
	flags.VisitAll(func(flag *pflag.Flag) {
		for _, name := range flag.Annotations[envAnnotation] {
			if value := strings.TrimSpace(os.Getenv(name)); value != "" && !slices.Contains(outranked, flag.Name) {
				if setErr := flags.Set(flag.Name, value); setErr != nil {
					err = errors.Join(err, fmt.Errorf("%s: %w", name, setErr))
				}
			}
		}
	})
	return err
}
