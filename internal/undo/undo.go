// Package undo holds the clean-ups that a driver may refuse, so that they can be tried again.
package undo

import (
	"errors"
	"sync"

	"github.com/gpumr/gpumr/mr/driver"
)

// Steps are the calls that take back what has been done so far. The zero value has none.
type Steps struct {
	mu    sync.Mutex // guards steps while they run
	steps []func() error
}

// Add adds a step. All steps are added before the first call of Run.
func (u *Steps) Add(step func() error) { u.steps = append(u.steps, step) }

// Run takes the steps in reverse. Each is safe only after the one before, so Run stops at a failure, and resumes there
// when it is called again, which mr.Device.Undo can see to. A lost device runs no more work and will never accept the
// step, so Run reports that failure and goes on.
func (u *Steps) Run() (lost error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for last := len(u.steps) - 1; last >= 0; last-- {
		if err := u.steps[last](); errors.Is(err, driver.ErrDeviceLost) {
			lost = err
		} else if err != nil {
			return err
		}
		u.steps = u.steps[:last]
	}
	return lost
}

// Retries are clean-ups that have failed, and that do not depend on each other. The zero value has none.
type Retries struct {
	mu     sync.Mutex // guards failed
	failed []func() error
}

// Add keeps a clean-up for the next call of Run.
func (r *Retries) Add(cleanUp func() error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failed = append(r.failed, cleanUp)
}

// Run tries each clean-up again, with no lock held, and keeps those that still fail.
func (r *Retries) Run() (err error) {
	r.mu.Lock()
	failed := r.failed
	r.failed = nil
	r.mu.Unlock()
	for _, cleanUp := range failed {
		if failure := cleanUp(); failure != nil {
			r.Add(cleanUp)
			err = errors.Join(err, failure)
		}
	}
	return err
}
