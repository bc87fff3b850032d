package registry

import (
	"maps"
	"slices"
)

// followPlacement has the sessions store what they keep only in memory while the node is apart from its fleet, since
// another node may then take them over at any moment.
func (g *Registry) followPlacement() {
	if g.Placement == nil {
		return
	}
	g.Contested = g.Placement.Apart
	g.Placement.OnApart(func() {
		g.mu.Lock()
		names := slices.Collect(maps.Keys(g.entries))
		g.mu.Unlock()
		for _, name := range names {
			go g.saveIfLoaded(name)
		}
	})
}

func (g *Registry) saveIfLoaded(name string) {
	e := g.Loaded(name)
	if e == nil {
		return
	}
	if err := e.Run.Save(); err != nil {
		g.Logger.Warn("could not store a session's latest steps", "session", name, "error", err)
	}
}
