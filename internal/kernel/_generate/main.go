// Command generate writes the AVX2 and AVX-512 assembly of package kernel.
//
// rules.go mirrors the plain loops of package optimizer line by line, and machine.go turns its
// operations into instructions for float32 and float64. The assembly finds the
// fields of Step and Sums by name, through the go_asm.h that the compiler writes.
package main

import (
	"flag"
	"fmt"
	"os"
	"slices"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
)

var asm = build.NewContext()

func main() {
	commandLine := flag.NewFlagSet("generate", flag.ExitOnError)
	flags := build.NewFlags(commandLine)
	_ = commandLine.Parse(os.Args[1:]) // exits on an error

	asm.ConstraintExpr("!purego")
	for _, vectorBytes = range []int{32, 64} {
		for _, p := range []precision{single, double} {
			stepFunction(p)
			probeFunction(p)
		}
	}
	roundFunctions()
	halfFunctions()
	blockFunctions()
	streamFunction()
	config := flags.Config()
	config.Passes = slices.Insert(config.Passes, 0, pass.Interface(pass.Func(func(file *ir.File) error {
		file.Includes = append(file.Includes, "go_asm.h")
		return nil
	})))
	os.Exit(build.Main(config, asm))
}

func begin(name string, p precision, signature string) {
	declare(fmt.Sprintf("%s%dx%d", name, 8*p.size, vectorBytes/p.size), signature)
}

// stepFunction holds two loops for each Kind, which differ in their stores.
// Other options are branches inside the loop: they are always predicted, and
// keep the number of loops down.
func stepFunction(p precision) {
	begin("stepFloat", p, "func(step, dst, src, gradient, exchanged *byte, size int, sums *byte)")
	m := newMachine(p)
	for i, rule := range rules {
		otherKind := newLabel("not" + rule.kind)
		asm.CMPB(m.field("Kind"), operand.U8(i+1))
		asm.JNE(operand.LabelRef(otherKind))
		m.loadSlots(rule.slots)
		m.unless("Streams", func() {
			m.store = func(value, to operand.Op) { asm.VMOVUPS(value, to) }
			m.loop(func() { rule.body(m) })
		})
		m.when("Streams", func() {
			m.store = asm.VMOVNTPS
			m.loop(func() { rule.body(m) })
			asm.SFENCE()
		})
		asm.Label(otherKind)
	}
	m.storeSums()
	asm.VZEROUPPER()
	asm.RET()
}

func probeFunction(p precision) {
	begin("probeFloat", p, "func(dst, x, v *byte, size int, beta float64)")
	m := &machine{precision: p, offset: asm.GP64(), size: argument("size")}
	dst, x, v := argument("dst"), argument("x"), argument("v")
	scalar, beta := asm.XMM(), newVector()
	asm.Load(asm.Param("beta"), scalar)
	if p.size == 4 {
		asm.VCVTSD2SS(scalar, scalar, scalar)
	}
	p.broadcast(scalar, beta)
	m.loop(func() {
		asm.VMOVUPS(probeAt(m, m.load(x), m.load(v), beta), m.at(dst))
	})
	asm.VZEROUPPER()
	asm.RET()
}
