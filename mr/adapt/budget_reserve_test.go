package adapt_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumr/gpumr/mr"
	"github.com/gpumr/gpumr/mr/adapt"
	"github.com/gpumr/gpumr/mr/driver/sim"
)

type reserveResult struct {
	budget *adapt.Budget
	err    error
}

// queueFor starts a Reserve, and returns once that is waiting.
func queueFor(ctx context.Context, b *adapt.Budget, size int) <-chan reserveResult {
	result, before := make(chan reserveResult, 1), b.Stats().Waiting
	go func() {
		reserved, err := b.Reserve(ctx, size)
		result <- reserveResult{reserved, err}
	}()
	yieldUntil(func() bool { return b.Stats().Waiting > before || len(result) > 0 })
	return result
}

func granted(t *testing.T, result <-chan reserveResult) *adapt.Budget {
	t.Helper()
	got := <-result
	require.NoError(t, got.err)
	return got.budget
}

func TestWaitersAreServedInOrder(t *testing.T) {
	b := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{})
	r := adapt.Charge(clearable(), b)
	p := take(t, r, 3*oneMiB, nil)
	large, small := queueFor(t.Context(), b, 4*oneMiB), queueFor(t.Context(), b, oneMiB)
	assert.Equal(t, 2, b.Stats().Waiting, "the small one would fit, but came later")
	_ = refusalOf(t, r, oneMiB, nil)

	give(t, r, p, 3*oneMiB, nil)
	first := granted(t, large)
	assert.Equal(t, 1, b.Stats().Waiting)
	require.NoError(t, first.Close())
	granted(t, small)
	take(t, r, 3*oneMiB, nil)
}

func TestWaiterAtItsOwnLimitHoldsUpNoOtherTenant(t *testing.T) {
	server := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{})
	ann := budgetOf(t, 2*oneMiB, adapt.BudgetOptions{Parent: server})
	bob := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{Parent: server})
	cat := budgetOf(t, 4*oneMiB, adapt.BudgetOptions{Parent: server, Floor: oneMiB})
	running := granted(t, queueFor(t.Context(), ann, 2*oneMiB))
	annNext := queueFor(t.Context(), ann, 2*oneMiB)
	require.NoError(t, granted(t, queueFor(t.Context(), bob, oneMiB)).Close())

	bobNext := queueFor(t.Context(), bob, 3*oneMiB)
	take(t, adapt.Charge(clearable(), cat), oneMiB, nil) // a floor is good whoever waits
	require.NoError(t, running.Close())
	running = granted(t, annNext)
	assert.Equal(t, 1, bob.Stats().Waiting)
	annNext = queueFor(t.Context(), ann, 2*oneMiB)
	require.NoError(t, running.Close())
	running = granted(t, bobNext)
	require.NoError(t, running.Close())
	granted(t, annNext)
}

func TestCancelledWaiterLetsTheNextOneIn(t *testing.T) {
	b := budgetOf(t, 2*oneMiB, adapt.BudgetOptions{})
	take(t, adapt.Charge(clearable(), b), oneMiB, nil)
	ctx, cancel := context.WithCancel(t.Context())
	large, small := queueFor(ctx, b, 2*oneMiB), queueFor(t.Context(), b, oneMiB)
	cancel()
	err := (<-large).err
	assert.ErrorIs(t, err, context.Canceled)
	var cause *adapt.BudgetError
	require.ErrorAs(t, err, &cause)
	assert.Same(t, b, cause.Budget)
	require.NoError(t, granted(t, small).Close())
	_, err = b.Reserve(ctx, 1)
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, adapt.BudgetStats{
		Limit: 2 * oneMiB, Used: oneMiB, Live: oneMiB, Peak: oneMiB, Refused: 2 * oneMiB, Refusals: 1,
	}, b.Stats())
}

func TestWaitersFollowChangesToTheBudget(t *testing.T) {
	server := budgetOf(t, 8*oneMiB, adapt.BudgetOptions{})
	b := budgetOf(t, 2*oneMiB, adapt.BudgetOptions{Parent: server})
	take(t, adapt.Charge(clearable(), b), 2*oneMiB, nil)
	waiter := queueFor(t.Context(), b, oneMiB)
	require.NoError(t, b.SetLimit(3*oneMiB))
	granted(t, waiter)

	large, small := queueFor(t.Context(), b, 3*oneMiB), queueFor(t.Context(), b, oneMiB)
	require.NoError(t, b.SetLimit(2*oneMiB))
	assert.True(t, causeOf(t, (<-large).err).TooLarge)
	require.NoError(t, server.SetLimit(8*oneMiB))
	assert.Error(t, server.Close(), "blocks are live")
	assert.ErrorIs(t, (<-small).err, mr.ErrClosed)
}

func TestFreedBytesCountUntilTheirWorkIsDone(t *testing.T) {
	k := newKit(t, sim.Config{})
	tenant := budgetOf(t, 2*oneMiB, adapt.BudgetOptions{CountPending: true})
	r := adapt.Charge(k.pool, budgetOf(t, 4*oneMiB, adapt.BudgetOptions{Parent: tenant}))
	slow, quick := take(t, r, oneMiB, k.a), take(t, r, oneMiB, k.b)
	k.hold(k.a)
	release := k.hold(k.b)
	give(t, r, slow, oneMiB, k.a)
	give(t, r, quick, oneMiB, k.b)
	assert.Equal(t, adapt.BudgetStats{
		Limit: 2 * oneMiB, Used: 2 * oneMiB, Peak: 2 * oneMiB, Pending: 2 * oneMiB,
	}, tenant.Stats())
	assert.Nil(t, refusalOf(t, r, 3*oneMiB, k.b).Wait)

	refusal := refusalOf(t, r, oneMiB, k.b)
	require.NotNil(t, refusal.Wait)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, refusal.Wait(cancelled), context.Canceled)
	release()
	require.NoError(t, refusal.Wait(t.Context()), "the stream that is still held is not waited for")
	give(t, r, take(t, r, oneMiB, nil), oneMiB, nil)
	assert.Equal(t, oneMiB, tenant.Stats().Used)
}

func TestWaiterWakesWhenPendingWorkEnds(t *testing.T) {
	k := newKit(t, sim.Config{})
	b := budgetOf(t, oneMiB, adapt.BudgetOptions{CountPending: true})
	request := granted(t, queueFor(t.Context(), b, oneMiB))
	r := adapt.Charge(k.pool, request)
	p := take(t, r, oneMiB, k.a)
	next := queueFor(t.Context(), b, oneMiB)
	release := k.hold(k.a)
	give(t, r, p, oneMiB, k.a)
	require.NoError(t, request.Close())
	assert.Equal(t, 1, b.Stats().Waiting)
	release()
	granted(t, next)
}

func TestPendingBytesOfAnOpenGraphAreNotWaitedFor(t *testing.T) {
	k := newKit(t, sim.Config{})
	b := budgetOf(t, oneMiB, adapt.BudgetOptions{CountPending: true})
	r := adapt.Charge(k.pool, b)
	p := take(t, r, oneMiB, k.a)
	graph, err := k.a.Capture(func() error { return r.Deallocate(p, bytesOf(oneMiB), k.a) })
	require.NoError(t, err)
	assert.Nil(t, refusalOf(t, r, oneMiB, k.b).Wait)
	require.NoError(t, graph.Close())
	k.sync(k.a)
	give(t, r, take(t, r, oneMiB, k.b), oneMiB, k.b)
}

func TestPendingChargesSurviveDriverFaults(t *testing.T) {
	k := newKit(t, sim.Config{})
	b := budgetOf(t, oneMiB, adapt.BudgetOptions{CountPending: true})
	r := adapt.Charge(k.pool, b)
	p := take(t, r, oneMiB, k.a)
	k.gpu.Inject(sim.Fault{Call: sim.CallRecord})
	require.Error(t, r.Deallocate(p, bytesOf(oneMiB), k.a))
	require.Error(t, r.Deallocate(p+256, bytesOf(oneMiB), k.a))
	assert.Equal(t, oneMiB, b.Stats().Live)

	give(t, r, p, oneMiB, k.a)
	mend := k.gpu.Inject(sim.Fault{Call: sim.CallDone, Sticky: true, Err: errOnPurpose})
	_, err := mr.AllocateContext(t.Context(), r, bytesOf(oneMiB), k.a)
	assert.ErrorIs(t, err, errOnPurpose)
	assert.Equal(t, oneMiB, b.Stats().Pending)
	mend()
	mend = k.gpu.Inject(sim.Fault{Lost: true})
	assert.Zero(t, b.Stats().Pending, "nobody queues for ever behind a lost device")
	mend()
}
