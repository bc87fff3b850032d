package main

import (
	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

// credentials is how a command proves itself to a server, and checks the server.
type credentials struct {
	token, tokenFile string
	tls              bool
	ca, cert, key    string
}

func (c *credentials) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&c.token, "token", "",
		"bearer `token`; other users can read a command line, so prefer the variable")
	flags.StringVar(&c.tokenFile, "token-file", "", "`file` that holds the bearer token")
	flags.BoolVar(&c.tls, "tls", false, "use TLS, and trust the system's authorities")
	flags.StringVar(&c.ca, "ca", "", "use TLS, and trust the certificates in this PEM `file`")
	flags.StringVar(&c.cert, "cert", "", "use mutual TLS, with the client certificate in this PEM `file`")
	flags.StringVar(&c.key, "key", "", "PEM `file` with the key of --cert")
	cmd.MarkFlagsMutuallyExclusive("token", "token-file")
}

// credentialsOf is for completion, which runs apart from the command.
func credentialsOf(cmd *cobra.Command) credentials {
	value := func(name string) string { return cmd.Flag(name).Value.String() }
	return credentials{
		value("token"), value("token-file"), value("tls") == "true", value("ca"), value("cert"), value("key"),
	}
}

func (c credentials) options() ([]client.Option, error) {
	options := []client.Option{client.WithToken(c.token)}
	if c.tokenFile != "" {
		options = []client.Option{client.WithTokenFile(c.tokenFile)}
	}
	if !c.tls && c.ca+c.cert+c.key == "" {
		return options, nil
	}
	config, err := client.LoadTLS(c.ca, c.cert, c.key)
	return append(options, client.WithTLS(config)), err
}
