package sim

type watchedBlock struct{}

func (g *GPU) checkBlocks(work) {}
