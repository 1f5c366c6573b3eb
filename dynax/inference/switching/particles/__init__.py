"""The Rao-Blackwellised particle filter (Chen and Liu 2000; Doucet, Gordon and Krishnamurthy 2001).

Given its regimes, a switching model is linear. So particles need only sample the regimes,
and each holds the state's exact distribution under its own history.
"""
