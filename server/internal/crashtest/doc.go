// Package crashtest holds only tests. They run sessions on a simulated disk, crash, fail and damage it, and
// compare what comes back with a model that shares no code with the server.
//
// OPTSTATE_LONG=1 runs many more cases. A failure prints the seed and the operation, which reproduce it.
package crashtest
