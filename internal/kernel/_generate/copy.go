package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// copyPrefetchBytes is a page, at whose end the CPU's own prefetching stops.
const copyPrefetchBytes = 4 << 10

// streamFunction copies whole cache lines to an aligned dst, past the cache.
func streamFunction() {
	declare("streamAVX2", "func(dst, src *byte, count int)")
	dst, src := argument("dst"), argument("src")
	countUp(64, func(index reg.Register) {
		asm.PREFETCHT0(operand.Mem{Base: src, Index: index, Scale: 1, Disp: copyPrefetchBytes})
		for _, half := range []int{0, 32} {
			value := asm.YMM()
			asm.VMOVDQU(operand.Mem{Base: src, Index: index, Scale: 1, Disp: half}, value)
			asm.VMOVNTDQ(value, operand.Mem{Base: dst, Index: index, Scale: 1, Disp: half})
		}
	})
	asm.VZEROUPPER()
	asm.SFENCE()
	asm.RET()
}
