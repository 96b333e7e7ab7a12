package pool

// A block on loan to another process stays where it is: its free is put off until the last loan ends.

import (
	"fmt"
	"sync"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/pool/internal/blocks"
)

// A loan counts the borrowers of a block.
type loan struct {
	borrowers int
	freed     *heldBlock // the free that is put off, if there has been one
}

// Lend holds in place the live block that ptr points into, for use by another process. If the block is freed before
// the loan ends, it stays pending until then. See [mr.Lender].
func (p *Pool[P]) Lend(ptr P) (mr.Loan, error) {
	e := p.engine()
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.ready(); err != nil {
		return mr.Loan{}, err
	}
	id := e.holding(int(ptr))
	if id == 0 {
		return mr.Loan{}, fmt.Errorf("%w: %#x is in no live block of the pool", mr.ErrInvalidPointer, uintptr(ptr))
	}
	if e.loans == nil {
		e.loans = map[blocks.ID]*loan{}
	}
	if e.loans[id] == nil {
		e.loans[id] = new(loan)
	}
	e.loans[id].borrowers++
	b := e.table.At(id)
	b.Tag |= tagLent

	below, err := e.backing.lend(b.Addr, b.Want)
	if err != nil {
		e.endLoan(id)
		return mr.Loan{}, err
	}
	return mr.Loan{Pages: below.Pages, End: sync.OnceValue(func() (err error) {
		if below.End != nil {
			err = below.End()
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		e.endLoan(id)
		return err
	})}, nil
}

func (e *engine) endLoan(id blocks.ID) {
	lent := e.loans[id]
	if lent.borrowers--; lent.borrowers > 0 {
		return
	}
	delete(e.loans, id)
	e.table.At(id).Tag &^= tagLent
	if lent.freed != nil {
		e.held = append(e.held, *lent.freed)
		e.drainIfClosed()
	}
}
