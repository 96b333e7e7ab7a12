package gpuapi

import "github.com/gpumr/gpumr/mr/driver"

// Active implements [driver.Prober]. HIP has no contexts to ask about, so there it counts only this back end's.
func (d *Driver) Active(ordinal int) (active bool, err error) {
	lib, err := d.library()
	if err != nil {
		return false, err
	}
	if err := lib.checkOrdinal("probe", ordinal); err != nil {
		return false, err
	}
	if !lib.contexts {
		d.mu.Lock()
		defer d.mu.Unlock()
		return d.primary(ordinal) != nil, nil
	}
	err = lib.run(func(t *thread) error {
		state, err := t.result(t.call(primaryState, uintptr(ordinal), t.out(1), t.out(0)))
		active = state != 0
		return err
	})
	return active, err
}

// Pinned implements [driver.Prober].
func (d *Driver) Pinned(addr driver.Addr) (pinned bool) {
	lib, err := d.library()
	if err != nil || addr == 0 {
		return false
	}
	ask := func(t *thread) (err error) {
		pinned, err = isPinned(t, addr)
		return err
	}
	// A driver may want a current context for the question. Any will do, as long as none is created for it.
	for ordinal := range lib.devices {
		if active, _ := d.Active(ordinal); !active {
			continue
		}
		if opened, err := d.Open(ordinal); err == nil {
			defer opened.Close()
			return opened.(reference).base().run(ask) == nil && pinned
		}
	}
	return lib.run(ask) == nil && pinned
}

func isPinned(t *thread, addr driver.Addr) (bool, error) {
	s := &t.scratch
	if t.lib.entries[pointerInfo.index] != 0 {
		s.facts = pointerFacts{}
		err := t.call(pointerInfo, address(&s.facts), uintptr(addr))
		return s.facts.memoryType == memoryTypeHost && s.facts.isManaged == 0, err
	}
	s.queries, s.pointers = [2]int32{pointerMemoryType, pointerIsManaged}, [2]uintptr{t.out(0), t.out(1)}
	err := t.call(pointerAttributes, uintptr(len(s.queries)), address(&s.queries), address(&s.pointers), uintptr(addr))
	return t.results[0] == memoryTypeHost && t.results[1] == 0, err
}
