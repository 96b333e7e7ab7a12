package gpuapi

import "github.com/gpumr/gpumr/mr/driver"

// EnablePeer implements [driver.PeerLinker].
func (d *Device) EnablePeer(peer driver.Device) error {
	other, err := d.sibling(peerEnable, peer)
	if err != nil || other.ordinal == d.ordinal {
		return err
	}
	return d.run(func(t *thread) error {
		linked, err := t.get(peerCanAccess, uintptr(d.ordinal), uintptr(other.ordinal))
		if err != nil {
			return err
		}
		if linked == 0 {
			return d.lib.refuse(d.lib.symbol(peerCanAccess), driver.ErrUnsupported,
				"device %d has no link to device %d", d.ordinal, other.ordinal)
		}
		if err := t.call(peerEnable, other.name(), 0); codeOf(err) != codePeerEnabled {
			return err
		}
		return nil
	})
}

// CopyPeer implements [driver.PeerLinker].
func (d *Device) CopyPeer(
	dst driver.Addr, dstDevice driver.Device, src driver.Addr, srcDevice driver.Device, size int, s driver.Stream,
) error {
	to, from, err := d.peerContexts(dstDevice, srcDevice, s)
	if err != nil {
		return err
	}
	if to == nil {
		return d.Copy(dst, src, size, s)
	}
	if err := d.checkSize(copyPeerAsync, size, 0); err != nil || size == 0 {
		return err
	}
	return d.call(copyPeerAsync, uintptr(dst), to.name(), uintptr(src), from.name(), uintptr(size), uintptr(s))
}

// peerContexts returns the contexts that CUDA's calls for peers take, or nil if the plain call must serve on s.
//
// Neither vendor captures its call for peers: CUDA spoils the capture, and HIP runs the copy at once. HIP's plain copy
// is otherwise the same, so it always serves. CUDA's serves in a capture.
func (d *Device) peerContexts(dstDevice, srcDevice driver.Device, s driver.Stream) (to, from *context, err error) {
	copier := copyPeerAsync
	if d.lib.copyKind {
		copier = copyKindAsync
	}
	if to, err = d.sibling(copier, dstDevice); err != nil {
		return nil, nil, err
	}
	if from, err = d.sibling(copier, srcDevice); err != nil || d.lib.copyKind {
		return nil, nil, err
	}
	if capturing, err := d.Capturing(s); err != nil || capturing {
		return nil, nil, err
	}
	return to, from, nil
}

// sibling returns the context of an open device of the same library.
func (d *Device) sibling(f *function, device driver.Device) (*context, error) {
	other, ok := device.(reference)
	if !ok || other.base().lib.entries[initialize.index] != d.lib.entries[initialize.index] {
		return nil, d.lib.refuse(d.lib.symbol(f), driver.ErrWrongDevice, "the peer is not a device of this back end")
	}
	if other.base().closed.Load() {
		return nil, d.lib.refuse(d.lib.symbol(f), driver.ErrClosed, "the peer is closed")
	}
	return other.base().context, nil
}
