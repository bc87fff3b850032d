package quadratic_test

import (
	"fmt"
	"log"
	"math/big"

	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/optimizer/quadratic"
)

// Heavy ball reaches the minimum at step 2, and its velocity carries it past.
func ExampleSolve() {
	for _, rule := range []optimizer.Rule{optimizer.HeavyBall, optimizer.Nesterov} {
		result, err := quadratic.Solve(quadratic.Problem{
			Rule: rule, Start: []float64{4}, Center: []float64{0}, Curvature: []float64{1},
			LR: 0.5, Momentum: 0.5, Steps: 4,
		})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(rule)
		fmt.Println(result)
	}
	// Output:
	// heavy-ball
	// k=0 x=(4.00000000) v=(0.00000000) probe=NONE g=NONE f=8.00000000
	// k=1 x=(2.00000000) v=(-2.00000000) probe=(4.00000000) g=(4.00000000) f=2.00000000
	// k=2 x=(0.00000000) v=(-2.00000000) probe=(2.00000000) g=(2.00000000) f=0.00000000
	// k=3 x=(-1.00000000) v=(-1.00000000) probe=(0.00000000) g=(0.00000000) f=0.50000000
	// k=4 x=(-1.00000000) v=(0.00000000) probe=(-1.00000000) g=(-1.00000000) f=0.50000000
	// steps=4 gradients=4 losses=5
	// nesterov
	// k=0 x=(4.00000000) v=(0.00000000) probe=NONE g=NONE f=8.00000000
	// k=1 x=(2.00000000) v=(-2.00000000) probe=(4.00000000) g=(4.00000000) f=2.00000000
	// k=2 x=(0.50000000) v=(-1.50000000) probe=(1.00000000) g=(1.00000000) f=0.12500000
	// k=3 x=(-0.12500000) v=(-0.62500000) probe=(-0.25000000) g=(-0.25000000) f=0.00781250
	// k=4 x=(-0.21875000) v=(-0.09375000) probe=(-0.43750000) g=(-0.43750000) f=0.02392578
	// steps=4 gradients=4 losses=5
}

// The loss rises at step 2, although the objective is convex.
func ExampleSolveExact() {
	vector := func(text string) []*big.Rat {
		v, err := quadratic.ParseVector(text)
		if err != nil {
			log.Fatal(err)
		}
		return v
	}
	result, err := quadratic.SolveExact(quadratic.ExactProblem{
		Rule: optimizer.Momentum, Start: vector("2,1"), Center: vector("0,0"), Curvature: vector("1,4"),
		LR: big.NewRat(1, 4), Momentum: big.NewRat(4, 5), Steps: 2,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result)
	// Output:
	// k=0 x=(2,1) v=(0,0) probe=NONE g=NONE f=4
	// k=1 x=(3/2,0) v=(2,4) probe=(2,1) g=(2,4) f=9/8
	// k=2 x=(29/40,-4/5) v=(31/10,16/5) probe=(3/2,0) g=(3/2,0) f=4937/3200
	// steps=2 gradients=2 losses=3
}

func ExampleNesterovTuning() {
	lr, momentum, err := quadratic.NesterovTuning(1, 100)
	if err != nil {
		log.Fatal(err)
	}
	radius, err := quadratic.SpectralRadius(optimizer.Nesterov, lr, momentum, 1)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("lr %.2f, momentum %.4f, slowest mode %.4f\n", lr, momentum, radius)
	// Output: lr 0.01, momentum 0.8182, slowest mode 0.9000
}
