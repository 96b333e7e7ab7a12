package mr

// Waiting on a FenceQueue. One caller polls the driver, and the others sleep in order of arrival.
//
// An item that becomes ready ends every wait, but usually has room for only one of the callers, and the others come
// back. So a change wakes only a few sleepers at once, and a timer wakes the rest of those whose wait it has ended.
// Changes that follow each other closely then share one pass over the sleepers.

import (
	"container/list"
	"context"
	"time"

	"github.com/gpumr/gpumr/internal/poll"
)

const (
	// listsPerPoll is how many unfinished lists a waiting caller asks about between two pauses.
	listsPerPoll = 32
	// wakeBatch sleepers are woken by a change, and as many after each wakeInterval.
	wakeBatch, wakeInterval = 16, time.Millisecond
)

// fenceWaiters is the state of the callers who wait on a queue. The queue's lock guards it.
type fenceWaiters struct {
	polling bool          // a caller polls on behalf of all
	changed chan struct{} // closed when the poller's wait may be over, or a list has a new front; then nil

	sleepers list.List // of sleeper
	changes  uint64    // counts the times that every wait may have ended
	timerSet bool
}

type sleeper struct {
	woken   chan struct{}
	changes uint64 // as they were when it fell asleep
}

// Waiter returns the Wait function for an [OutOfMemoryError], or nil if no item can be waited for. The function returns
// once an item is ready, or has been swept since this call, or none can be waited for any more. If many callers wait,
// the first 16 return at once, with one more for each further item, and the others at 16 a millisecond.
func (q *FenceQueue[T]) Waiter() func(context.Context) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if _ = q.readInbox(); !q.waitable() { // the next sweep meets the error again
		return nil
	}
	swept := q.swept
	return func(ctx context.Context) error {
		return q.wait(ctx, func() bool { return len(q.ready) > 0 || q.swept != swept || !q.waitable() })
	}
}

// Wait waits until an item is ready for a sweep, however long that takes, or until ctx ends.
func (q *FenceQueue[T]) Wait(ctx context.Context) error {
	return q.wait(ctx, func() bool { return len(q.ready) > 0 })
}

// waitable reports whether waiting would make an item ready. A fence that cannot be read would end every wait at once.
func (q *FenceQueue[T]) waitable() bool { return len(q.ready) > 0 || q.streams.len > q.unreadable }

// wait polls or sleeps until over, which runs under mu, reports true.
func (q *FenceQueue[T]) wait(ctx context.Context, over func() bool) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	defer q.findPoller()
	for !over() {
		if q.polling {
			q.sleep(ctx)
		} else {
			q.pollUntilChange(ctx)
		}
		if err := ctx.Err(); err != nil && !over() {
			return err
		}
	}
	return nil
}

// sleep blocks until the caller is woken or ctx ends. The caller holds mu, which is released meanwhile.
func (q *FenceQueue[T]) sleep(ctx context.Context) {
	woken := make(chan struct{})
	place := q.sleepers.PushBack(sleeper{woken, q.changes})
	q.mu.Unlock()
	select {
	case <-ctx.Done():
	case <-woken:
	}
	q.mu.Lock()
	q.sleepers.Remove(place)
}

// pollUntilChange makes the caller the poller, until the queue changes or ctx ends. A new front counts as a change: its
// work may be short, so the pauses must start afresh. The caller holds mu, which is released meanwhile.
func (q *FenceQueue[T]) pollUntilChange(ctx context.Context) {
	changed := listen(&q.changed)
	q.polling = true
	q.mu.Unlock()
	defer func() {
		q.mu.Lock()
		q.polling = false
	}()
	finished := func() (bool, error) {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.changed == changed {
			_ = q.advance(listsPerPoll) // the sweep that follows reports it
		}
		return q.changed != changed, nil
	}
	_ = poll.Until(ctx, finished, func() []poll.Signal { return append(q.signals(), changed, q.inbox.signal()) })
}

// signals returns a signal for the front of each stream's list. If there are more lists than one poll asks about, or
// one has no signal, it returns the nil signal, which has them polled.
func (q *FenceQueue[T]) signals() (signals []poll.Signal) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.streams.len > listsPerPoll || q.unreadable > 0 {
		return []poll.Signal{nil}
	}
	for list := range q.streams.all {
		signal := list.entries[0].part.signal()
		if signal == nil {
			return []poll.Signal{nil}
		}
		signals = append(signals, signal)
	}
	return signals
}

// The methods from here on need mu.

// findPoller is for a caller who leaves. It wakes a sleeper to poll, unless the timer is about to.
func (q *FenceQueue[T]) findPoller() {
	if !q.polling && q.sleepers.Len() > 0 && !q.anyOverdue() {
		q.wakeFirst()
	}
}

// endWaits notes that every wait may be over, and wakes the poller and up to n sleepers now.
func (q *FenceQueue[T]) endWaits(n int) {
	q.changes++
	broadcast(&q.changed)
	q.wakeOverdue(n)
}

func (q *FenceQueue[T]) wakeOverdue(n int) {
	for ; n > 0 && q.anyOverdue(); n-- {
		q.wakeFirst()
	}
	if !q.timerSet && q.anyOverdue() {
		q.timerSet = true
		time.AfterFunc(wakeInterval, func() {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.timerSet = false
			q.wakeOverdue(wakeBatch)
		})
	}
}

// anyOverdue reports whether anyone has slept through a change.
func (w *fenceWaiters) anyOverdue() bool {
	first := w.sleepers.Front()
	return first != nil && first.Value.(sleeper).changes != w.changes
}

func (w *fenceWaiters) wakeFirst() { close(w.sleepers.Remove(w.sleepers.Front()).(sleeper).woken) }
