package state

// TryRetain is Retain for a caller that holds no reference yet. It fails if the last one has been released.
func (s *State) TryRetain() bool {
	for {
		refs := s.refs.Load()
		if refs == 0 {
			return false
		}
		if s.refs.CompareAndSwap(refs, refs+1) {
			return true
		}
	}
}
